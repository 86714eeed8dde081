"""`torch.compile(backend="fusedops")` on whole models, through Inductor."""

import contextlib
import copy
import logging
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers
from support import gpt_fast_style
from support.checkpoints import make_model
from support.compiling import assert_agree, ops_run_by, without_inductor
from support.inputs import BF16, randn
from torch._inductor.utils import run_and_get_code

import fusedops
from fusedops.bench import engines
from fusedops.ops.composition import COMPOSED_OPS

LAYERS = 2


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_layers_fused(ops, layers, norms, decodes):
    counts = [ops[op] for op in ("out_proj_residual", "swiglu", "rope_repeat", "rms_norm", "flash_decode_attention")]
    counts[1] += ops["swiglu_gemm"]
    assert counts == [2 * layers, layers, layers, norms, layers * decodes]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "dtype", "tolerance", "dynamic"),
    [
        pytest.param("qwen3", BF16, 0.05, False, id="qwen3 with static shapes and cache"),
        pytest.param("llama", torch.float32, 1e-4, False, id="llama with static shapes and cache"),
        pytest.param("qwen3", BF16, 0.05, True, id="qwen3 with dynamic shapes and cache"),
    ],
)
@torch.no_grad()
def test_transformers_model(model_type, dtype, tolerance, dynamic):
    model = make_model(model_type, num_hidden_layers=LAYERS, head_dim=32, initializer_range=0.05).to(dtype)
    # Inductor 2.10 writes invalid C++ for the bounds check in transformers' mask. The docs give this way around it.
    options = {"assert_indirect_indexing": False} if dynamic and torch.__version__ < "2.11" else None
    compiled = torch.compile(model, backend="fusedops", fullgraph=True, dynamic=dynamic, options=options)
    cache_argument = engines.cache_argument(model)
    caches = [
        transformers.DynamicCache(config=model.config) if dynamic else transformers.StaticCache(model.config, 16)
        for _ in range(2)
    ]
    for cache in [] if dynamic else caches:
        cache.early_initialization(3, 2, 32, dtype, "cpu")
    mask, held = torch.ones(3, 16, dtype=torch.int64), 0
    mask[0, :2] = 0  # Left padding.

    for tokens in (5, 1, 1):
        held += tokens
        inputs = {
            "input_ids": torch.randint(300, (3, tokens)),
            "attention_mask": mask[:, :held].clone() if dynamic else mask,
        }
        compiled(**inputs, **{cache_argument: copy.deepcopy(caches[0])})  # Tracing would show in the profile.
        output, ops = ops_run_by(lambda: compiled(**inputs, **{cache_argument: caches[0]}))  # noqa: B023
        expected = model(**inputs, **{cache_argument: caches[1]})
        assert_agree(output.logits[:, -3:], expected.logits[:, -3:], tolerance)
        norms = 1 + LAYERS * (4 if model_type == "qwen3" else 2)
        assert_layers_fused(ops, LAYERS, norms, decodes=tokens == 1)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_gpt_fast_style_block(dynamic):
    block = gpt_fast_style.Block(3).to(BF16)
    compiled = torch.compile(copy.deepcopy(block), backend="fusedops", fullgraph=True, dynamic=dynamic)
    for positions in (torch.arange(5), torch.tensor([5]), torch.tensor([6])):
        x = randn(3, len(positions), gpt_fast_style.HIDDEN, dtype=BF16)
        compiled(x, positions)
        output, ops = ops_run_by(lambda: compiled(x, positions))  # noqa: B023
        assert_agree((output, compiled.keys), (block(x, positions), block.keys), 0.02)
        assert_layers_fused(ops, 1, 2, decodes=len(positions) == 1)


@pytest.mark.slow
def test_training_gives_eagers_gradients_and_sees_each_update():
    models = [make_model(num_hidden_layers=1, head_dim=32).train() for _ in range(2)]
    runs = [torch.compile(models[0], backend="fusedops", fullgraph=True), models[1]]
    ids = torch.randint(300, (2, 9))
    for _ in range(2):
        for model, run in zip(models, runs, strict=True):
            model.zero_grad()
            _, ops = ops_run_by(lambda: run(ids, labels=ids, use_cache=False).loss.backward())  # noqa: B023
            assert bool(ops["swiglu_backward"] and ops["rope_repeat_backward"]) == (run is not model)
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        assert_agree(*([p.grad for p in model.parameters()] for model in models), 1e-3)


@torch.no_grad()
def test_a_residual_is_written_in_place_and_a_new_weight_is_seen():
    layer = torch.nn.Linear(32, 48)
    step = torch.compile(lambda x, residual: residual.add_(layer(x)), backend="fusedops", fullgraph=True)
    x, residual = randn(4, 32), torch.zeros(4, 48)
    _, (code,) = run_and_get_code(step, x, residual)
    assert "down_proj_writeback" in code
    assert not re.search(r"= empty_strided_cpu\(|cpp_fused", code)
    first = layer(x)
    layer.weight.mul_(2)
    second = layer(x)
    step(x, residual)
    layer.weight = torch.nn.Parameter(randn(48, 32))
    torch.testing.assert_close(step(x, residual), first + second + layer(x))


@pytest.mark.parametrize("inside", [False, True])
def test_training_under_autocast(inside):
    models = [make_model(num_hidden_layers=1, head_dim=32, initializer_range=0.05).train() for _ in range(2)]
    ids = torch.randint(300, (2, 8))

    def loss(model):
        with torch.autocast("cpu") if inside else contextlib.nullcontext():
            return model(ids, labels=ids, use_cache=False).loss

    with torch.autocast("cpu", enabled=not inside):
        ours, ops = ops_run_by(lambda: torch.compile(loss, backend=without_inductor, fullgraph=True)(models[0]))
        theirs = loss(models[1])
    assert {"out_proj_residual", "swiglu", "rms_norm", "rope_repeat"} <= set(ops)
    ours.backward(), theirs.backward()
    assert_agree(*([p.grad for p in model.parameters()] for model in models), 0.05)


@pytest.mark.parametrize(("is_slow", "rows", "fuses"), [(True, 17, True), (False, 16, True), (False, 17, False)])
def test_many_bf16_rows_are_left_to_pytorch_where_its_gemm_is_fast(set_fast_bf16_gemm, is_slow, rows, fuses):
    set_fast_bf16_gemm(not is_slow)
    layer, x = torch.nn.Linear(32, 32, dtype=BF16), randn(rows, 32, dtype=BF16)
    _, ops = ops_run_by(lambda: torch.compile(lambda: x + layer(x), backend=without_inductor, fullgraph=True)())
    assert set(ops) == ({"out_proj_residual"} if fuses else set())


@pytest.mark.parametrize(
    ("is_slow", "trains", "fuses"), [(True, True, True), (False, False, True), (False, True, False)]
)
def test_training_in_bf16_keeps_pytorchs_attention_where_that_is_fast(set_fast_bf16_gemm, is_slow, trains, fuses):
    set_fast_bf16_gemm(not is_slow)

    def attend(q, k):
        return torch.nn.functional.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)

    q, k = randn(2, 4, 9, 16, dtype=BF16).requires_grad_(trains), randn(2, 2, 9, 16, dtype=BF16)
    output, ops = ops_run_by(lambda: torch.compile(attend, backend=without_inductor, fullgraph=True)(q, k))
    assert ("flash_attention" in ops) == fuses
    assert_agree(output, attend(q, k), 0.01)


@pytest.mark.parametrize(
    ("options", "returns_logits", "fuses"),
    [
        ({}, False, True),
        ({"reduction": "none", "ignore_index": 3}, False, True),
        ({"label_smoothing": 0.1}, False, True),
        ({"weight": torch.arange(40.0)}, False, False),
        ({}, True, False),
    ],
)
def test_a_head_and_its_loss(options, returns_logits, fuses):
    x, weight, target = randn(2, 9, 32).requires_grad_(), randn(40, 32).requires_grad_(), torch.arange(18)

    def loss_of():
        logits = torch.nn.functional.linear(x, weight)
        loss = torch.nn.functional.cross_entropy(logits.float().view(-1, 40), target, **options)
        return loss + logits[0, 0, 0] if returns_logits else loss

    ours, ops = ops_run_by(torch.compile(loss_of, backend=without_inductor, fullgraph=True))
    assert ("preshuffle_gemm" in ops) == fuses  # The loss is composed of our GEMM, where a bare head would not be.
    assert_agree(*((loss, torch.autograd.grad(loss.sum(), (x, weight))) for loss in (ours, loss_of())), 1e-5)


@pytest.mark.parametrize(
    "transform", [lambda z: z / 8, lambda z: 0.3 * z, lambda z: torch.tanh(z * 2 / 3.0) * 3.0, torch.tanh]
)
def test_a_head_with_a_bias_a_scale_or_a_soft_cap(transform):
    leaves = [randn(*shape).requires_grad_() for shape in ((18, 32), (40, 32), (40,))]

    def loss_of():
        logits = transform(torch.nn.functional.linear(*leaves))
        return torch.nn.functional.cross_entropy(logits, torch.arange(18), label_smoothing=0.1)

    ours, ops = ops_run_by(torch.compile(loss_of, backend=without_inductor, fullgraph=True))
    assert "preshuffle_gemm" in ops
    assert_agree(*((loss, torch.autograd.grad(loss, leaves)) for loss in (ours, loss_of())), 1e-5)


def test_a_training_step_of_transformers_has_its_attention_and_its_loss_fused(capsys):
    model, ids = make_model(head_dim=32).train(), torch.tensor([[1, 2, 3]])
    fusedops.explain(lambda: model(ids, labels=ids, use_cache=False).loss)
    out = capsys.readouterr().out
    assert "3 x attention -> flash_attention" in out
    assert "1 x linear + cross-entropy -> linear_cross_entropy" in out


def test_a_patched_model_compiles_into_one_graph():
    model, ids = fusedops.patch(make_model(head_dim=32), quant="int8"), torch.tensor([[1, 2, 3]])
    compiled = torch.compile(model, backend=without_inductor, fullgraph=True)
    compiled(ids, use_cache=False)
    logits, ops = ops_run_by(lambda: compiled(ids, use_cache=False).logits)
    assert ops["rope_repeat"] == 3
    assert_agree(logits, model(ids).logits, 0.02)


def test_a_joined_gate_and_up_become_one_op_even_in_a_checkpointed_region():
    layer, x = torch.nn.Linear(32, 64).requires_grad_(False), randn(4, 32)

    def mlp(x):
        gate, up = layer(x).chunk(2, -1)
        return torch.nn.functional.silu(gate) * up

    def checkpointed(x):
        return torch.utils.checkpoint.checkpoint(mlp, x, use_reentrant=False)

    output, ops = ops_run_by(lambda: torch.compile(checkpointed, backend=without_inductor, fullgraph=True)(x))
    assert set(ops) == {"swiglu_gemm"}
    assert_agree(output, mlp(x), 1e-5)


@pytest.mark.slow
def test_the_backend_is_found_without_an_import():
    code = (
        "import torch; linear = torch.nn.functional.linear;"
        " f = torch.compile(lambda x, w: x + linear(x, w), backend='fusedops');"
        " print(f(torch.ones(1, 2), torch.ones(2, 2)).tolist(), hasattr(torch.ops.fusedops, 'swiglu'))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[[3.0, 3.0]] True\n"


@torch.no_grad()
def test_explain(capsys):
    model, ids = make_model(head_dim=32), torch.tensor([[1, 2, 3]])
    for _ in range(10):  # More often than Dynamo would recompile one function.
        fusedops.explain(torch.nn.RMSNorm(4), torch.ones(4))
        assert capsys.readouterr().out == "Fused:\n    1 x RMSNorm -> rms_norm\nLeft: nothing\n"
    fusedops.explain(model, ids, use_cache=False)
    fused, left = capsys.readouterr().out.split("Left:")
    assert re.search(r"3 x SwiGLU -> swiglu \(modeling_qwen3.py:\d+\)", fused)
    assert "3 x attention -> flash_attention" in fused
    assert left == " nothing\n"


def test_explain_reports_a_graph_break(capsys):
    def broken(x):
        torch._dynamo.graph_break()
        return x + 1

    fusedops.explain(broken, torch.ones(4))
    assert re.search(r"Left:\n +\d x graph break, because of this: .*graph_break", capsys.readouterr().out)
    model = make_model(num_hidden_layers=1, head_dim=32).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    fusedops.explain(model, torch.tensor([[1, 2, 3]]), use_cache=False)
    out = capsys.readouterr().out
    assert "graph break" in out or "SwiGLU" in out  # In transformers 5.27, a side effect in each layer breaks it.


@pytest.mark.slow
def test_a_module_with_packed_weights_goes_through_aotinductor(tmp_path):
    module, x = fusedops.nn.Linear.from_linear(torch.nn.Linear(32, 40), quant="int8"), randn(3, 32)
    with torch.no_grad():
        exported = torch.export.export(module, (x,))
        package = torch._inductor.aoti_compile_and_package(exported, package_path=str(tmp_path / "linear.pt2"))
        result, ops = ops_run_by(lambda: torch._inductor.aoti_load_package(package)(x))
        assert ops == {"preshuffle_gemm": 1}
        assert torch.equal(result, module(x))


@pytest.mark.slow
def test_a_graph_skips_autograd_only_while_nothing_needs_it():
    norm, x = torch.nn.RMSNorm(32), randn(3, 32)
    compiled = torch.compile(norm, backend="fusedops", fullgraph=True)
    with torch.no_grad():
        assert_agree(compiled(x), norm(x), 1e-5)
    assert_agree(*(torch.autograd.grad(run(x).sum(), norm.weight) for run in (compiled, norm)), 1e-5)


def test_inductor_knows_our_ops(caplog):
    """Otherwise it describes each one's arguments for this message, which in some releases takes minutes."""
    x, weight, target = randn(5, 32), randn(40, 32), torch.arange(5)

    def loss_of():
        return fusedops.linear_cross_entropy(fusedops.rms_norm(x, weight[0]), weight, target, reduction="sum")

    logger = logging.getLogger("torch._inductor.graph")
    with mock.patch.object(logger, "handlers", [caplog.handler]), caplog.at_level(logging.INFO, logger.name):
        options = {"fx_graph_cache": False}
        assert_agree(torch.compile(loss_of, backend="fusedops", fullgraph=True, options=options)(), loss_of(), 1e-6)
    assert "implicit fallback" not in caplog.text
    assert {*COMPOSED_OPS, torch.ops.fusedops.grouped_gemm_wgrad.default} <= set(torch._inductor.lowering.lowerings)
