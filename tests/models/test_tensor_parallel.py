"""Two ranks on loopback, against one process."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.checkpoints import (
    BEYOND_LLAMA,
    HYBRID,
    HYBRID_MOE,
    MOE,
    make_model,
    our_logits,
    random_prompt,
    save_as_fp8,
    save_stacked,
)
from support.low_bit_checkpoints import save_as_awq, save_as_compressed_tensors, save_as_gptq
from torch import distributed, multiprocessing

from fusedops import LLM, SamplingParams, models
from fusedops.checkpoints.tensors import Tensors
from fusedops.engine import assembly

IDS = random_prompt(210)  # Two chunks, the first with no token that reaches the head.
PROMPTS = [IDS, IDS[:100], IDS[5:9]]
PARAMS = [SamplingParams(max_tokens=30), SamplingParams(1.0, seed=1, max_tokens=30), SamplingParams(2.0, max_tokens=30)]
ROOT = Path(__file__).parents[2]
WIDE = {"head_dim": 128, "num_attention_heads": 2, "intermediate_size": 256, "initializer_range": 0.05}

# How to save each checkpoint, and the config of its model.
CHECKPOINTS = {
    **{name: (None, fields) for name, fields in BEYOND_LLAMA.items()},
    "dense": (None, {"head_dim": 32, "tie_word_embeddings": True}),
    "biased": (None, {"model_type": "llama", "attention_bias": True, "mlp_bias": True}),
    "experts": (None, MOE | {"mlp_only_layers": [1]}),
    "hybrid": (None, HYBRID),
    "next": (None, HYBRID_MOE | {"model_type": "qwen3_next"}),
    "stacked": (save_stacked, MOE),
    "fp8": (save_as_fp8, MOE | WIDE | {"moe_intermediate_size": 256, "mlp_only_layers": [1]}),
    "cut blocks": (save_as_fp8, WIDE | {"intermediate_size": 384}),
}
# A rank's share of the inputs cuts through these groups.
LOW_BIT = {
    "awq": (save_as_awq, {"group_size": 128}),
    "gptq": (save_as_gptq, {"desc_act": True, "sym": False}),
    "mxfp4": (save_as_compressed_tensors, {"scheme": "MXFP4"}),
}
LOW_BIT_MODEL = (
    MOE | WIDE | {"hidden_size": 128, "moe_intermediate_size": 128, "mlp_only_layers": [1], "num_experts": 4}
)
REFUSED = {
    "odd heads": (None, {"num_key_value_heads": 3}, "the model's 3 KV heads do not divide among 2 ranks"),
    "odd experts": (None, MOE | {"moe_intermediate_size": 33}, "33 columns of each expert do not divide among 2"),
}


def join(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    return distributed.group.WORLD


def layer_bytes_read(load):
    read, total = Tensors.mapped, [0]

    def counting(checkpoint, name, *index):
        values = read(checkpoint, name, *index)
        total[0] += values.nbytes * ("_proj" in name)
        return values

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tensors, "mapped", counting)
        return load(), total[0]


def run_rank(rank, root):
    group, found = join(rank, root), {}
    torch.manual_seed(rank)
    assembly.free_bytes = lambda device: (1 + rank) << 20
    for name in CHECKPOINTS:
        model, read = layer_bytes_read(lambda name=name: models.load(root / name, process_group=group))
        found[name] = {"logits": our_logits(model, IDS, 200), "read": read}
    _, cache = model.prefill([IDS], 220)
    with torch.profiler.profile() as profile:
        model.decode([1], cache)
    found["collectives"] = [event.name for event in profile.events() if event.name.startswith("c10d::")]
    found["sampled"] = model.generate([IDS, IDS[:5]], 12, temperature=2.0)
    llm = LLM(root / "experts", cache_tokens=256, speculate=root / "dense", process_group=group)
    found["llm"] = [completion.token_ids for completion in llm.generate(PROMPTS, PARAMS)]
    found["pool"] = LLM(root / "dense", process_group=group)._engine.requests.cache_tokens
    found["int8"] = our_logits(models.load(root / "experts", quant="int8", process_group=group), IDS, 200)
    for name in LOW_BIT:
        found[name] = our_logits(models.load(root / name, process_group=group), IDS, 200)
    for name in REFUSED:
        try:
            models.load(root / name, process_group=group)
        except ValueError as error:
            found[name] = str(error)
    torch.save(found, root / f"rank {rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.slow
def test_two_ranks(tmp_path):
    for name, (save, fields, *_) in (CHECKPOINTS | REFUSED).items():
        model = make_model(**fields)
        save(model, tmp_path / name) if save else model.save_pretrained(tmp_path / name)
    for name, (save, options) in LOW_BIT.items():
        make_model(**LOW_BIT_MODEL).save_pretrained(tmp_path / name)
        save(tmp_path / name, **options)
    multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    ranks = [torch.load(tmp_path / f"rank {rank}.pt") for rank in range(2)]

    for name in CHECKPOINTS:
        alone, read = layer_bytes_read(lambda name=name: models.load(tmp_path / name))
        expected = our_logits(alone, IDS, 200)
        assert torch.equal(ranks[0][name]["logits"], ranks[1][name]["logits"])
        torch.testing.assert_close(ranks[0][name]["logits"], expected, rtol=0, atol=2e-5 * float(expected.abs().max()))
        assert all(0.49 < rank[name]["read"] / read < 0.52 for rank in ranks), name
    for name in LOW_BIT:
        expected = our_logits(models.load(tmp_path / name), IDS, 200)
        assert ((ranks[0][name] - expected).norm(dim=1) / expected.norm(dim=1)).median() < 2e-2, name
    assert ranks[0]["collectives"] == ["c10d::allreduce_"] * 2 * 3
    assert ranks[0]["sampled"] == ranks[1]["sampled"]
    assert len(set(ranks[0]["sampled"][0])) > 6
    assert (ranks[0]["llm"], ranks[0]["pool"]) == (ranks[1]["llm"], ranks[1]["pool"])
    assert ranks[0]["llm"][:2] == [c.token_ids for c in LLM(tmp_path / "experts").generate(PROMPTS[:2], PARAMS[:2])]
    assert torch.cosine_similarity(ranks[0]["int8"], ranks[0]["experts"]["logits"]).median() > 0.99
    for name, (*_, message) in REFUSED.items():
        assert all(message in rank[name] for rank in ranks)


def generate_until_killed(rank, folder):
    def on_token(row, token):
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    model = models.load(folder, process_group=join(rank, folder))
    try:
        model.generate([IDS], 50, on_token=on_token)
    except RuntimeError:
        os._exit(7)


@pytest.mark.slow
def test_a_rank_that_dies_ends_the_other(tmp_path):
    make_model().save_pretrained(tmp_path)
    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=generate_until_killed, args=(rank, tmp_path), daemon=True) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
    assert [rank.exitcode for rank in ranks] == [7, -signal.SIGKILL]


# Gloo's threads now and then abort a process that exits while they live. Looking for them fails every time.
RUN_AND_LOOK_FOR_THREADS = """
import pathlib, runpy, sys
del sys.argv[0]
variables = runpy.run_path(sys.argv[0])
assert not any("gloo" in name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm"))
"""


@pytest.mark.slow
def test_the_example_under_torchrun(tiny):
    script = [ROOT / "examples" / "qwen3_decode.py", "--model", tiny, "--prompt", "hello", "--max-new-tokens", "20"]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    launcher += ["--no-python", sys.executable, "-c", RUN_AND_LOOK_FOR_THREADS]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    alone, together = (
        subprocess.run([sys.executable, *command], capture_output=True, text=True, env=environment, check=True).stdout
        for command in (script, [*launcher, *script, "--tensor-parallel"])
    )
    assert together.count("tokens/s") == 1
    assert together.splitlines()[-2] == alone.splitlines()[0]  # Older releases of gloo print a greeting first.
    assert len(set(alone.splitlines()[0])) > 5


def test_something_that_is_not_a_group(tiny):
    with pytest.raises(ValueError, match="process_group must be a ProcessGroup that this process is in, got 2"):
        models.load(tiny, process_group=2)
