"""The packed weights of a frozen model are parameters that libraries can read, copy, train and change."""

import copy
import io
import pickle

import peft
import pytest
import torch
from support.architectures import build
from support.checkpoints import relative_error, their_logits
from support.compiling import ops_run_by

import fusedops

PROMPT = list(range(2, 22))
IDS = torch.tensor([PROMPT])


def pair(quant="int8", model_type="llama", **fields):
    """A frozen model, and a stock one with the same real values."""
    stock = build(model_type, **fields)
    model = fusedops.patch(copy.deepcopy(stock), quant, frozen=True)
    stock.load_state_dict(model.state_dict())
    return model, stock.requires_grad_(False)


def is_packed(weight):
    return hasattr(weight, "quant")


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


READS = [
    lambda w: w[3:40:2], lambda w: w[-1], lambda w: w[:, 5], lambda w: w[torch.tensor([3, 1])], lambda w: w[7:7],
    lambda w: w.data[:3], lambda w: w.half(), lambda w: w.to("cpu", torch.float64), lambda w: w.detach().clone(),
    lambda w: w.mT @ w, lambda w: torch.cat([w, w]), lambda w: w.norm(), lambda w: w.view(-1), lambda w: w.chunk(2)[1],
    lambda w: torch.tensor(w.tolist()), lambda w: torch.tensor(w.detach().numpy()), lambda w: w.contiguous(),
    lambda w: torch.zeros_like(w).copy_(w), lambda w: torch.nn.Parameter(w[:2].clone()), lambda w: w[:2] * 2,
    copy.deepcopy, saved_and_loaded, lambda w: saved_and_loaded(w[:2]), lambda w: pickle.loads(pickle.dumps(w.data)),
]  # fmt: skip


@pytest.mark.parametrize(("model_type", "quant"), [("llama", "int4"), ("gpt2", "fp8"), ("gpt_oss", None)])
def test_reading_gives_the_real_values(model_type, quant):
    model, stock = pair(quant, model_type, num_hidden_layers=1)
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in stock.named_parameters()]
    packed = {name: weight for name, weight in model.named_parameters() if is_packed(weight)}
    assert len(packed) > 4
    for name, weight in packed.items():
        assert isinstance(weight, torch.nn.Parameter)
        for read in READS:
            with torch.inference_mode("attn" in name):
                torch.testing.assert_close(read(weight), read(stock.get_parameter(name).data))
        assert is_packed(weight)


def test_the_memory_footprint_is_the_truth():
    (model, stock), (quantized, _) = pair(None), pair("int8")
    assert model.get_memory_footprint() == stock.get_memory_footprint()
    assert 0.25 < quantized.get_memory_footprint() / stock.get_memory_footprint() < 0.3
    assert quantized.lm_head.weight.nbytes == quantized.lm_head.weight.packed.nbytes


def unfreeze_each(model):
    for parameter in list(model.parameters()):
        parameter.requires_grad = True


@pytest.mark.parametrize(
    "unfreeze",
    [
        lambda model: model.requires_grad_(True),
        unfreeze_each,
        lambda model: model.model.layers[0].self_attn.k_proj.requires_grad_(),
        lambda model: model.lm_head.weight.requires_grad_(),
        lambda model: [p.requires_grad_() for name, p in model.named_parameters() if "up_proj" in name],
    ],
)
@pytest.mark.parametrize("model_type", ["qwen2", "gpt_oss"])
def test_asking_for_a_gradient_makes_a_layer_trainable(unfreeze, model_type):
    models, results = pair(None, model_type, tie_word_embeddings=True), []
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        unfreeze(model)
        for _ in range(2):
            model.train()(IDS, labels=IDS).loss.backward()
            optimizer.step()
        results.append(model.state_dict())
        assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
    assert not any(is_packed(weight) and weight.requires_grad for weight in models[0].parameters())


def add_to_data(layer):
    layer.weight.data += 0.1


def replace_data(layer):
    layer.weight.data = layer.weight.data.flip(0)


def assign_rows(layer):
    layer.weight.data[:9] = 0.5


def scale_rows(layer):
    layer.weight[3:] = layer.weight[3:] * 2


@pytest.mark.parametrize(
    "write",
    [add_to_data, replace_data, assign_rows, scale_rows, lambda layer: torch.nn.init.zeros_(layer.weight),
     lambda layer: layer.weight.detach().mul_(3), lambda layer: layer.weight.copy_(layer.weight.flip(1))],
)  # fmt: skip
@torch.no_grad()
def test_a_write_takes_effect(write):
    models = pair(None)
    for model in models:
        write(model.model.layers[0].self_attn.v_proj), write(model.model.layers[1].mlp.up_proj)
    assert relative_error(*(their_logits(model, PROMPT) for model in models)) < 1e-4


@pytest.mark.parametrize(
    "write",
    [lambda w: w[0].zero_(), lambda w: w.data[2:].T.normal_(), lambda w: torch.add(w, 1, out=w),
     lambda w: torch._foreach_mul_([w], 2), lambda w: torch.nn.init.normal_(w[:2]),
     lambda w: w.view(-1).__setitem__(0, 1), torch.nn.Parameter],
)  # fmt: skip
def test_what_would_be_lost_is_refused_with_the_remedy(write):
    with pytest.raises(RuntimeError, match=r"requires_grad_\(\)"):
        write(pair()[0].lm_head.weight)


@pytest.mark.filterwarnings("ignore:a quantised weight was changed in place")
def test_embeddings_can_be_resized():
    models = pair(tie_word_embeddings=True)
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(140)
    assert relative_error(*(their_logits(model, [*PROMPT, 139]) for model in models)) < 0.05


@pytest.mark.parametrize("quant", [None, "int8"])
def test_casting_and_loading_leave_the_weights_packed(quant):
    model, stock = pair(quant, tie_word_embeddings=True)
    size = model.get_memory_footprint()
    peft.prepare_model_for_kbit_training(model.bfloat16())  # It casts each parameter's `data` to fp32.
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    model.load_state_dict(stock.state_dict(), assign=True)
    assert all(is_packed(weight) for weight in model.parameters() if weight.dim() == 2)
    assert model.get_memory_footprint() == pytest.approx(size, rel=0.01)
    assert relative_error(their_logits(model, PROMPT), their_logits(stock, PROMPT)) < 0.05


def test_training_nothing_is_refused():
    model = pair()[0].train()
    model.gradient_checkpointing_enable()
    with pytest.raises(RuntimeError, match=r"nothing to train. Add a PEFT adapter"):
        model(IDS, labels=IDS)


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj", "up_proj"]} | options)


CAUSAL = {"task_type": "CAUSAL_LM"}
ADAPTERS = {
    "lora": lambda: lora(target_modules="all-linear", bias="all"),
    "dora": lambda: lora(use_dora=True),
    "modules_to_save": lambda: lora(modules_to_save=["lm_head", "k_proj", "norm"]),
    "tied": lambda: lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "embedding": lambda: lora(target_modules=["embed_tokens", "lm_head"]),
    "tokens": lambda: lora(trainable_token_indices=[3, 4]),
    "pissa": lambda: lora(init_lora_weights="pissa"),
    "olora": lambda: lora(init_lora_weights="olora"),
    "replication": lambda: lora(layer_replication=[(0, 2), (1, 2)]),
    "experts": lambda: lora(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"]),
    "ia3": lambda: peft.IA3Config(**CAUSAL),
    "loha": lambda: peft.LoHaConfig(target_modules=["v_proj"]),
    "oft": lambda: peft.OFTConfig(target_modules=["v_proj"], oft_block_size=8),
    "vera": lambda: peft.VeraConfig(r=4, target_modules=["v_proj"]),
    "norms": lambda: peft.LNTuningConfig(**CAUSAL),
    "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=3, **CAUSAL),
    "prefix": lambda: peft.PrefixTuningConfig(num_virtual_tokens=3, **CAUSAL),
}


@pytest.mark.parametrize("method", ADAPTERS)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_peft_option_trains_what_it_says_over_a_quantised_base(method, tmp_path):
    """The rival is a stock model with the dequantised weights. Our int8 GEMM rounds its inputs as well."""
    model_type = {"experts": "qwen3_moe", "replication": "llama"}.get(method, "qwen2")
    bases, changes, losses = pair("int8", model_type, tie_word_embeddings=True), [], []
    fusedops.patch(bases[0], fused_loss=True)
    for base in reversed(bases):
        torch.manual_seed(1)
        model = peft.get_peft_model(base, ADAPTERS[method]()).train()
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        before, optimizer = copy.deepcopy(trained), torch.optim.SGD(trained.values(), lr=0.05)
        for _ in range(3):
            loss, ops = ops_run_by(lambda model=model: model(IDS, labels=IDS, use_cache=False).loss)
            loss.backward(), optimizer.step(), optimizer.zero_grad()
        changes.append({name: (trained[name] - before[name]).detach() for name in trained})
        losses.append(loss.item())
    theirs, ours = changes
    assert ops["preshuffle_gemm"] >= 4
    assert losses[1] == pytest.approx(losses[0], rel=0.01)
    assert [name for name in ours if ours[name].any()] == [name for name in theirs if theirs[name].any()] != []
    assert relative_error(*(torch.cat([each.flatten() for each in side.values()]) for side in (ours, theirs))) < 0.1

    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(pair("int8", model_type, tie_word_embeddings=True)[1], tmp_path)
    with torch.no_grad():
        assert relative_error(*(each.eval()(IDS, use_cache=False).logits for each in (model, loaded))) < 0.05


def test_merging_an_adapter_unpacks_only_its_layers(capsys):
    model = peft.get_peft_model(pair()[0], lora(init_lora_weights=False))
    expected = their_logits(model, PROMPT)
    with pytest.warns(UserWarning, match="now holds it in float"):
        merged = model.merge_and_unload()
    assert relative_error(their_logits(merged, PROMPT), expected) < 0.05
    attention = merged.model.layers[0].self_attn
    assert [is_packed(layer.weight) for layer in (attention.q_proj, attention.k_proj)] == [False, True]
    fusedops.explain(merged)
    assert "2 x linear, because its weight has since been unpacked" in capsys.readouterr().out


def test_a_peft_model_is_quantised_beneath_its_adapter():
    model = peft.get_peft_model(build("llama"), lora(r=32, init_lora_weights="pissa", modules_to_save=["lm_head"]))
    trained, expected = [p for p in model.parameters() if p.requires_grad], their_logits(model, PROMPT)
    assert fusedops.patch(model.train(), "int8") is model
    assert [id(p) for p in model.parameters() if p.requires_grad] == list(map(id, trained))
    assert all(module.training for module in model.modules())
    assert all(is_packed(p) for p in model.parameters() if p.dim() == 2 and not p.requires_grad)
    assert relative_error(their_logits(model, PROMPT), expected) < 0.05
