"""Damaged configs and checkpoints give a clear error or a model that runs, in bounded memory and time."""

import json
import random
import re
import resource
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.checkpoints import HYBRID_MOE, MOE, make_model, save_as_fp8
from support.gguf_files import add_tokenizer, write_gguf
from support.low_bit_checkpoints import save_as_awq, save_as_compressed_tensors, save_as_gptq

from fusedops import LLM, SamplingParams, models

ROUNDS = 120
VALUES = [
    None,
    True,
    0,
    -1,
    1,
    3,
    4096,
    10**8,
    10**30,
    0.5,
    -1e308,
    float("nan"),
    "",
    "a\nb",
    [],
    [None],
    [[1]],
    {},
    {"a": 1},
]
ABSENT_FIELDS = ["rope_scaling", "rope_theta", "sliding_window", "num_labels", "quantization_config", "text_config"]
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
KINDS = [
    ({"model_type": "llama", "rope_parameters": YARN}, lambda model, folder: None),
    (HYBRID_MOE, lambda model, folder: None),
    (MOE | {"num_experts": 4}, save_as_fp8),
    ({"model_type": "qwen2"}, lambda model, folder: save_as_awq(folder)),
    ({"head_dim": 64}, lambda model, folder: save_as_gptq(folder, desc_act=True)),
    ({"head_dim": 64}, lambda model, folder: save_as_compressed_tensors(folder, scheme="W4A16_ASYM")),
]


def places_in(value):
    for key in value if isinstance(value, dict) else range(min(len(value), 2)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


def damage_json(path, rng):
    fields = json.loads(path.read_text())
    parent, key = rng.choice([*places_in(fields), *((fields, name) for name in ABSENT_FIELDS)])
    parent[key] = rng.choice(VALUES)
    if rng.random() < 0.1:
        del parent[key]
    path.write_text(json.dumps(fields))


def damage_tensor(path, rng):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    name = rng.choice(sorted(tensors))
    tensor = tensors.pop(name)
    choices = [tensor[:0], tensor[1:], tensor[None], tensor.flatten()[0], tensor.flatten(), tensor.float().double()]
    choices += [torch.full_like(tensor.view(torch.uint8), 255).view(tensor.dtype), tensor.float().bool()]
    save_file(tensors | {rng.choice([name] * 5 + [name + "s", ""]): rng.choice(choices).clone()}, path)


def damage_bytes(path, rng):
    data = bytearray(path.read_bytes())
    data[rng.randrange(min(len(data), 3000))] = rng.randrange(256)
    path.write_bytes(data[: rng.choice([None, None, rng.randrange(len(data))])])


DAMAGES = [(damage_json, "config.json")] * 6 + [(damage_tensor, "model.safetensors")] * 2
DAMAGES += [(damage_json, "generation_config.json"), (damage_bytes, "config.json"), (damage_bytes, "model.safetensors")]


def fuzz(root):
    """Prints each unclear outcome, and then how many folders loaded and how many were refused."""
    rng, counts = random.Random(0), [0, 0]
    for number, (fields, convert) in enumerate(KINDS):
        (model := make_model(**fields | SIZES)).save_pretrained(root / str(number))
        convert(model, root / str(number))
        for _ in range(ROUNDS):
            folder = shutil.copytree(root / str(number), root / "damaged", dirs_exist_ok=True)
            damage, file = rng.choice(DAMAGES)
            damage(folder / file, rng)
            try:
                models.load(folder).prefill([[0]], 1)
                counts[0] += 1
            except Exception as error:
                counts[1] += 1
                names_a_place = str(folder) in str(error) or str(error).startswith("load: ")
                if not (isinstance(error, (ValueError, FileNotFoundError)) and names_a_place) or "\n" in str(error):
                    print(f"{number}, {damage.__name__}: {error!r:.300}")
    print(*counts)


def damage_header(data, rng):
    """A number becomes an absurd or a nearby one, a byte any other, or the file ends early."""
    place, kind = rng.randrange(data.index(b"blk.1.") + 1500), rng.random()
    if kind < 0.1:
        return data[: rng.choice([place, rng.randrange(len(data))])]
    if kind < 0.6:  # What follows a name is its type or its rank, and then its value or its sizes.
        place = rng.choice([match.end() for match in re.finditer(rb"[a-z_.]{9,}", data[: place + 200])])
        place += rng.choice([0, 4, 4, 4, 8, 12, 20, 24])
    number = rng.choice([0, 1, 2, 7, 33, 2**16, 2**31 - 1, 2**32 - 1, 2**40, 2**64 - 1, rng.randrange(256)])
    new = number.to_bytes(8, "little")[: rng.choice([1, 4, 4, 8])]
    return data[:place] + new + data[place + len(new) :]


def fuzz_gguf(root):
    rng, counts, path = random.Random(0), [0, 0], root / "damaged.gguf"
    tokenizer, sizes = (
        transformers.Qwen2Tokenizer().train_new_from_iterator(["the theory"], 270),
        SIZES | {"head_dim": 32},
    )
    tokenizer.chat_template = "{{ messages }}"

    def describe(writer):
        add_tokenizer(writer, tokenizer, "qwen2", 300)

    for fields in (KINDS[0][0], HYBRID_MOE | {"num_experts": 4, "linear_value_head_dim": 32}):
        data = write_gguf(make_model(**fields | sizes), root / "whole.gguf", lambda _: "Q5_1", describe).read_bytes()
        for _ in range(4 * ROUNDS):
            path.unlink(missing_ok=True)
            path.write_bytes(damage_header(data, rng))
            try:
                LLM(path, cache_tokens=64, max_batch=1).generate([1], SamplingParams(max_tokens=1))
                counts[0] += 1
            except Exception as error:
                counts[1] += 1
                names_a_place = str(path) in str(error) or str(error).startswith("load: ")
                if not (isinstance(error, ValueError) and names_a_place) or "\n" in str(error):
                    print(f"{error!r:.300}")
    print(*counts)


@pytest.mark.slow
@pytest.mark.parametrize("function", ["fuzz", "fuzz_gguf"])
def test_every_outcome_is_clear(tmp_path, function):
    tests = Path(__file__).parents[1]
    code = f"import runpy, sys; sys.path.insert(0, {str(tests)!r}); runpy.run_path({__file__!r}, run_name='__main__')"
    result = subprocess.run([sys.executable, "-c", code, tmp_path, function], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    *unclear, counts = filter(None, result.stdout.splitlines())
    assert not unclear, "\n".join(unclear)
    assert min(map(int, counts.split())) > ROUNDS


if __name__ == "__main__":
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (300, 300))
    warnings.simplefilter("ignore")
    globals()[sys.argv[2]](Path(sys.argv[1]))
