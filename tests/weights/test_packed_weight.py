import copy
import io
from pathlib import Path

import backends
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from inputs import BF16, FLOATS, FP8, WEIGHT_KINDS, make_weight, positive, randn
from oracles import same_bits

import fusedops
from fusedops import PackedWeight, preshuffle
from fusedops.weights import packed_weight

every_kind = pytest.mark.parametrize("kind", WEIGHT_KINDS[1:])


def assert_same_weight(a, b):
    assert (a.shape, a.quant) == (b.shape, b.quant)
    assert all(x is y is None or same_bits(x, y) for x, y in zip(a.unpack(), b.unpack(), strict=True))
    assert torch.equal(a.dequantize(), b.dequantize())


@given(n=st.integers(0, 70), k=st.integers(0, 200), dtype=st.sampled_from(FLOATS))
def test_unquantised_values_come_back_exactly(n, k, dtype):
    weight = randn(k, n, dtype=dtype).T
    packed = preshuffle(weight)
    assert (packed.shape, packed.dtype, packed.unpack()[1]) == (weight.shape, dtype, None)
    assert same_bits(packed.unpack()[0], weight)
    assert torch.equal(packed.dequantize(), weight.float())


@pytest.mark.parametrize(
    ("dtype", "options", "scale_shape", "block"),
    [
        (FP8, {}, (1300,), (1, 300)),
        (FP8, {"quant": "fp8"}, (11, 3), (128, 128)),
        (torch.int8, {}, (11, 3), (128, 128)),
        (torch.int8, {}, (1300, 3), (1, 128)),
        (torch.int8, {"quant": "int4"}, (1300, 10), (1, 32)),
        (torch.int8, {"quant": "int4", "group_size": 128}, (1300, 3), (1, 128)),
    ],
)
def test_given_values_and_scales_come_back_exactly(dtype, options, scale_shape, block):
    values, scale = randn(1300, 300, dtype=dtype), positive(*scale_shape)
    if options.get("quant") == "int4":
        values = values >> 4
    packed = preshuffle(values, scale=scale, **options)
    assert all(map(same_bits, packed.unpack(), (values, scale)))
    full_scale = torch.kron(scale.view(len(scale), -1), torch.ones(block))[:1300, :300]
    assert torch.equal(packed.dequantize(), values.float() * full_scale)


@pytest.mark.parametrize(("quant", "error", "bits"), [("fp8", 0.028, 8.1), ("int8", 0.009, 8.1), ("int4", 0.083, 4.5)])
def test_quantisation_error_and_size(quant, error, bits):
    # Rounding int4 to nearest with the plain absmax scale gives 0.097.
    weight = randn(256, 1024) * 10 ** (8 * torch.rand(256, 1) - 4)
    packed = preshuffle(weight, quant=quant)
    assert ((packed.dequantize() - weight).norm(dim=1) / weight.norm(dim=1)).mean() < error
    assert 8 * packed.nbytes <= bits * weight.numel()
    assert not preshuffle(torch.zeros(3, 40), quant=quant).dequantize().any()


@every_kind
def test_copies(kind):
    packed = make_weight(150, 200, kind, BF16)
    file = io.BytesIO()
    torch.save({"weight": packed}, file)
    file.seek(0)
    assert_same_weight(torch.load(file)["weight"], packed)
    assert_same_weight(copy.deepcopy(packed), packed)
    assert_same_weight(copy.deepcopy(packed).half().to("cpu"), packed)
    assert preshuffle(packed) is packed
    assert not packed.state_dict()
    assert packed.to("meta").device.type == "meta"


@pytest.mark.parametrize("n", [1, 16])
def test_results_never_alias_the_packed_data(n):
    weight = randn(n, 32)
    packed = preshuffle(weight)
    for tensor in (packed.unpack()[0], packed.dequantize(), packed.rows(torch.tensor(0))):
        tensor.zero_()
    assert torch.equal(packed.dequantize(), weight)


@every_kind
def test_rows(kind):
    packed, ids = make_weight(150, 200, kind, BF16), torch.tensor([[149, 0, 17], [17, 128, 3]])
    assert torch.equal(packed.rows(ids), packed.dequantize()[ids])
    assert packed.rows(ids[:0]).shape == (0, 3, 200)
    for bad in (150, -1):
        with pytest.raises(ValueError, match=f"ids must be from 0 to 149, got {bad}"):
            packed.rows(torch.tensor([bad]))


@pytest.mark.parametrize("dtype", [BF16, FP8, torch.int8])
def test_from_aiter(dtype):
    rows, columns, run = 32, 64, 16 // dtype.itemsize
    plain, scale = randn(rows, columns, dtype=dtype), None if dtype == BF16 else positive(rows, 1)
    n, k = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    shuffled = plain.new_empty(rows * columns)
    shuffled[(((n // 16) * (columns // run) + k // run) * 16 + n % 16) * run + k % run] = plain
    assert_same_weight(PackedWeight.from_aiter(shuffled.view(rows, columns), scale), preshuffle(plain, scale=scale))
    with pytest.raises(ValueError, match="multiples of 16"):
        PackedWeight.from_aiter(plain[:20], scale)


@pytest.mark.parametrize("dtype", [BF16, FP8, torch.int8])
def test_a_gpu_holds_the_very_bytes_of_aiter(dtype):
    shuffled, scale = randn(3, 32, 128, dtype=dtype), None if dtype == BF16 else positive(3, 32)
    with backends.served_by(None, "cuda"):
        packed = PackedWeight.from_aiter(shuffled, scale)
    assert torch.equal(packed._panels.flatten(), shuffled.view(torch.int8).flatten())


@every_kind
@pytest.mark.parametrize("groups", [(), (3,)])
@pytest.mark.parametrize("device_type", ["cuda", "npu"])
def test_moving_to_another_type_of_device_and_back(kind, groups, device_type):
    original = make_weight(150, 300, kind, BF16, groups)
    moved = copy.deepcopy(original)
    with backends.served_by(None, device_type):  # In here the CPU has that device's layout.
        moved.to("cpu")
        assert moved._panels.shape != original._panels.shape
        assert_same_weight(moved, original)
        if not groups:
            assert torch.equal(moved.rows(torch.tensor([149, 3])), original.dequantize()[[149, 3]])
    assert torch.equal(moved.to("cpu")._panels, original._panels)


@every_kind
def test_a_grouped_weight_is_its_matrices(kind):
    grouped = make_weight(150, 200, kind, BF16, (3,))
    (values, scale), options = grouped.unpack(), {"quant": grouped.quant, "group_size": 64 if "given" in kind else 32}
    assert grouped.shape == values.shape == (3, 150, 200)
    for index, real in enumerate(grouped.dequantize()):
        matrix = preshuffle(values[index], scale=None if scale is None else scale[index], **options)
        assert torch.equal(matrix.dequantize(), real)
    with pytest.raises(ValueError, match=r"must have shape \[N, K\], got \[3, 150, 200\]"):
        grouped.rows(torch.tensor([0]))


@pytest.mark.parametrize("name", ["packed_weights_format_1.pt", "grouped_weights_format_1.pt"])
def test_files_in_format_1_still_open(name):
    saved = torch.load(Path(__file__).parent / "data" / name)
    assert len(saved) == 7
    for packed, real in saved.values():
        assert torch.equal(packed.dequantize(), real)


def test_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="saved in format 2"):
        packed_weight._rebuild(2, randn(2, 2), None, None, 32)


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        (torch.ones(4), {}, r"weight must have shape \[N, K\] or \[G, N, K\], got \[4\]"),
        (torch.ones(4, 4).double(), {}, "weight must be bfloat16 or float16 or float32, got float64"),
        (torch.ones(4, 4), {"quant": "nf4"}, "quant must be .* got 'nf4'"),
        (torch.ones(4, 4), {"group_size": 16}, "group_size must be 32, 64 or 128, got 16"),
        (torch.ones(4, 4), {"scale": torch.ones(4)}, "must be float8_e4m3fn or int8, got float32"),
        (torch.ones(4, 4).to(FP8), {}, "scale must be given"),
        (torch.ones(4, 4).to(FP8), {"scale": torch.ones(3)}, r"scale must have shape \[4\]"),
        (torch.ones(4, 4).to(FP8), {"scale": torch.ones(4), "quant": "int8"}, "must be int8, got float8_e4m3fn"),
        (torch.full((4, 4), torch.nan).to(FP8), {"scale": torch.ones(4)}, "must be finite"),
        (torch.full((4, 4), torch.inf), {"quant": "int4"}, "must be finite"),
        (
            torch.full((4, 4), 8).to(torch.int8),
            {"scale": torch.ones(4, 1), "quant": "int4"},
            "from -8 to 7 for int4, got 8",
        ),
        (preshuffle(torch.ones(4, 4)), {"quant": "int8"}, "must be a plain tensor"),
    ],
)
def test_bad_arguments(weight, options, message):
    with pytest.raises(ValueError, match=f"preshuffle: .*{message}"):
        fusedops.preshuffle(weight, **options)
