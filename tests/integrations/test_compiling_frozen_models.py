"""`torch.compile` on a model whose weights are packed."""

import copy

import peft
import pytest
import torch
from support.architectures import build, inputs_of
from support.checkpoints import make_model, relative_error
from support.compiling import ops_run_by, without_inductor

import fusedops

IDS = torch.tensor([[3, 1, 4, 1, 5]])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def tied_model(quant=None):
    return fusedops.patch(make_model(tie_word_embeddings=True, num_hidden_layers=1), quant, frozen=True)


@pytest.mark.parametrize("model_type", ["gpt2", "bert", "t5"])
@torch.no_grad()
def test_tied_weights_compile_into_one_graph(model_type):
    """BERT's head and T5's decoder hold the tied weight some modules further down."""
    model = fusedops.patch(build(model_type, use_cache=False), frozen=True)
    inputs = inputs_of(model_type, padded=True)
    compiled = torch.compile(model, backend=without_inductor, fullgraph=True)
    compiled(**inputs)
    logits, ops = ops_run_by(lambda: compiled(**inputs).logits)
    assert relative_error(logits, model(**inputs).logits) < 1e-4
    assert ops["preshuffle_gemm"] >= 3


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=str)
def test_adapters_train_over_compiled_layers(options):
    """Q reads the weights of K and V before their wrappers are called, and DoRA reads each weight's values."""
    targets = ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"]
    config = peft.LoraConfig(r=4, init_lora_weights=False, target_modules=targets, **options)
    eager = peft.get_peft_model(tied_model(), config)
    compiled = copy.deepcopy(eager)
    compiled.compile(backend=without_inductor, fullgraph=not options)

    def gradients(model):
        model(IDS, labels=IDS, use_cache=False).loss.backward()
        return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])

    assert relative_error(gradients(compiled), gradients(eager)) < 1e-4


@pytest.mark.parametrize("read", [lambda w: w * 2, lambda w: w.T, lambda w: w[3:9], lambda w: w.data.float()])
@pytest.mark.parametrize("name", ["lm_head", "model.layers.0.self_attn.k_proj"])
def test_compiled_code_reads_the_real_values(name, read):
    layer = tied_model("int4").get_submodule(name)
    compiled = torch.compile(lambda: read(layer.weight) + 1, backend="aot_eager")
    torch.testing.assert_close(compiled(), read(layer.weight.dequantize()) + 1)


def test_compiled_code_cannot_write_through_a_view():
    head = tied_model().lm_head
    with pytest.raises(RuntimeError, match="a view of a packed weight cannot be written"):
        torch.compile(lambda: head.weight[0].zero_(), backend="aot_eager")()


@pytest.mark.parametrize(
    "change",
    [
        lambda head, values: head.weight.copy_(values),
        lambda head, values: head.weight.add_(values),
        lambda head, values: setattr(head, "weight", torch.nn.Parameter(values)),
        lambda head, values: head._parameters.update(weight=values),
    ],
    ids=["repacked", "thawed", "replaced", "swapped as by functional_call"],
)
@torch.no_grad()
def test_a_compiled_model_follows_a_changed_weight(change):
    model = tied_model()
    compiled = torch.compile(model, backend=without_inductor, fullgraph=True)
    before = compiled(IDS, use_cache=False).logits
    change(model.lm_head, torch.randn(model.lm_head.weight.shape))
    after = compiled(IDS, use_cache=False).logits
    assert relative_error(after, before) > 0.1
    assert relative_error(after, model(IDS).logits) < 1e-4
