import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.inputs import BF16, QUANTS, randn

import fusedops
from fusedops import nn

every_quant = pytest.mark.parametrize("quant", [None, *QUANTS, "int5", "int6"])


class Block(torch.nn.Module):
    def __init__(self, quant):
        super().__init__()
        self.norm, self.mlp = (
            nn.RMSNorm(72),
            nn.SwiGLUMLP(72, 100, bias=True, quant=quant, group_size=32 if quant == "mxfp4" else 64),
        )

    def forward(self, x):
        return self.mlp(self.norm(x), x)


def trained_block(quant):
    block, plain = (Block(quant), [torch.nn.Linear(72, 100), torch.nn.Linear(72, 100), torch.nn.Linear(100, 72)])
    block.mlp = nn.SwiGLUMLP.from_linears(*plain, quant=quant, group_size=32 if quant == "mxfp4" else 64)
    torch.nn.init.normal_(block.norm.weight)
    return block, plain


def test_values_and_gradients_match_torch_modules():
    block, (gate, up, down) = trained_block(None)
    x = randn(5, 72).requires_grad_()
    normed = torch.nn.functional.rms_norm(x, [72], block.norm.weight, 1e-6)
    expected, actual = x + down(torch.nn.functional.silu(gate(normed)) * up(normed)), block(x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual.square().sum(), [x, block.norm.weight, block.mlp.down_proj.bias]),
        torch.autograd.grad(expected.square().sum(), [x, block.norm.weight, down.bias]),
    )


@every_quant
def test_state_round_trips_through_safetensors(tmp_path, quant):
    block, x = trained_block(quant)[0], randn(5, 72)
    state = block.state_dict()
    assert state["mlp.down_proj.weight"].shape == (72, 50 if quant == "mxfp4" else 100)
    assert ("mlp.down_proj.weight_scale" in state) == (quant is not None)
    save_file(state, tmp_path / "block.safetensors")
    loaded, state = Block(quant), load_file(tmp_path / "block.safetensors")
    keys = set(state)
    loaded.load_state_dict(state)
    assert set(state) == keys
    assert torch.equal(loaded(x), block(x))
    assert torch.equal(copy.deepcopy(block)(x), block(x))
    assert torch.equal(torch.compile(block, backend="aot_eager", fullgraph=True)(x), block(x))


@every_quant
def test_the_state_of_a_torch_linear_loads(quant):
    plain, layer = torch.nn.Linear(40, 24), nn.Linear(40, 24, quant=quant, dtype=BF16)
    layer.load_state_dict(plain.state_dict())
    expected = fusedops.preshuffle(plain.weight if quant else plain.weight.to(BF16), quant=quant)
    assert torch.equal(layer.weight.dequantize(), expected.dequantize())
    assert layer(randn(3, 40, dtype=BF16)).dtype == BF16


def test_a_dtype_cast_reaches_an_unquantized_weight():
    plain, x = torch.nn.Linear(40, 24), randn(3, 40, dtype=BF16)
    layer = nn.Linear.from_linear(plain).to(BF16)
    assert torch.equal(layer(x), nn.Linear.from_linear(plain.to(BF16))(x))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({}, 'Missing key.*"weight"'),
        ({"weight": torch.ones(24, 41)}, r"weight must have shape \[24, 40\]"),
        ({"weight": torch.ones(24, 40), "other": torch.ones(1)}, 'Unexpected key.*"other"'),
        (nn.Linear(40, 24, False, quant="int8").state_dict(), "quant must be given"),
    ],
)
def test_a_state_that_does_not_fit(state, message):
    with pytest.raises(RuntimeError, match=message):
        nn.Linear(40, 24, bias=False).load_state_dict(state)


@every_quant
def test_a_layer_made_on_the_meta_device_loads(quant):
    saved, x = nn.Linear.from_linear(torch.nn.Linear(40, 24), quant=quant), randn(3, 40)
    layer = nn.Linear(40, 24, quant=quant, device="meta")
    layer.load_state_dict(saved.state_dict(), assign=True)
    assert torch.equal(layer(x), saved(x))


@pytest.mark.parametrize("make", [lambda: nn.Linear(4, 4), lambda: nn.SwiGLUMLP(4, 8, quant="int8")])
@pytest.mark.parametrize("then", [lambda m: m, copy.deepcopy, lambda m: m.half().float()])
def test_a_layer_that_was_never_loaded_does_not_run(make, then):
    layer = then(make())
    layer.load_state_dict({}, strict=False)
    with pytest.raises(RuntimeError, match=r"from_linear.*load_state_dict"):
        layer(torch.ones(1, 4))


def test_a_layer_runs_once_it_is_given_a_weight():
    layer = nn.Linear(4, 4)
    layer.weight = fusedops.preshuffle(torch.eye(4))
    assert layer(torch.ones(4)).tolist() == [1] * 4
