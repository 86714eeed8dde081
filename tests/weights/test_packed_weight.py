import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import backends
from support.inputs import BF16, FLOATS, FP8, PLANE_KINDS, QUANTS, WEIGHT_KINDS, make_weight, positive, randn
from support.oracles.bounds import same_bits

import fusedops
from fusedops import PackedWeight, preshuffle
from fusedops.weights import packed_weight

every_kind = pytest.mark.parametrize("kind", [*WEIGHT_KINDS[1:], *PLANE_KINDS])


def assert_same_weight(a, b):
    assert (a.shape, a.quant) == (b.shape, b.quant)
    assert all(x is y is None or same_bits(x, y) for x, y in zip(a.unpack(), b.unpack(), strict=True))
    assert a.zero_point is b.zero_point is None or same_bits(a.zero_point, b.zero_point)
    assert torch.equal(a.dequantize(), b.dequantize())


@given(n=st.integers(0, 70), k=st.integers(0, 200), dtype=st.sampled_from(FLOATS))
def test_unquantized_values_come_back_exactly(n, k, dtype):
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


@given(n=st.integers(0, 40), k=st.integers(0, 300), group=st.sampled_from([32, 64, 128]), dtype=st.sampled_from(FLOATS))
def test_given_uint4_comes_back_exactly(n, k, group, dtype):
    codes, zero_point = (torch.randint(16, (n, width), dtype=torch.uint8) for width in (k, -(-k // group)))
    scale = randn(*zero_point.shape, dtype=dtype)
    packed = preshuffle(codes, quant="uint4", scale=scale, zero_point=zero_point, group_size=group)
    assert all(map(same_bits, (*packed.unpack(), packed.zero_point), (codes, scale.float(), zero_point)))
    groups = torch.arange(k) // group
    assert torch.equal(packed.dequantize(), (codes.float() - zero_point[:, groups]) * scale[:, groups].float())
    assert (packed._displaced_bits is None) == (dtype != torch.float32 or scale.numel() == 0) or scale.numel() < 4


def test_every_mxfp4_code_and_scale():
    codes, scale = torch.arange(256, dtype=torch.uint8).repeat(253, 1), torch.arange(253, dtype=torch.uint8)[:, None]
    packed = preshuffle(codes, quant="mxfp4", scale=scale.expand(-1, 16))
    e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
    values = torch.stack([e2m1[codes.long() % 16], e2m1[codes.long() // 16]], -1).flatten(1)
    assert torch.equal(packed.dequantize().double(), values * 2.0 ** (scale.double() - 127))
    assert all(map(same_bits, packed.unpack(), (codes, scale.repeat(1, 16))))
    typed = preshuffle(
        codes.view(torch.float4_e2m1fn_x2), quant="mxfp4", scale=scale.repeat(1, 16).view(torch.float8_e8m0fnu)
    )
    assert_same_weight(typed, packed)


@given(
    quant=st.sampled_from([*QUANTS, "int5", "int6"]),
    k=st.integers(0, 70),
    size=st.sampled_from([0, 1e-42, 1e-30, 1, 1e37]),
)
def test_any_finite_weight_quantizes_to_a_finite_one_and_can_be_copied(quant, k, size):
    weight = torch.cat([randn(3, k), torch.ones(1, k), -torch.rand(1, k)]) * size
    packed = preshuffle(weight, quant=quant)
    assert ((packed.dequantize() - weight).abs() <= 0.8 * size + 1e-37).all()
    assert_same_weight(copy.deepcopy(packed), packed)


@pytest.mark.parametrize(
    ("quant", "error", "bits"),
    [
        ("fp8", 0.028, 8.1),
        ("int8", 0.009, 8.1),
        ("int6", 0.021, 6.5),
        ("int5", 0.042, 5.5),
        ("int4", 0.083, 4.5),
        ("uint4", 0.078, 5),
        ("mxfp4", 0.113, 4.5),
    ],
)
def test_quantization_error_and_size(quant, error, bits):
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
    assert_same_weight(copy.deepcopy(packed).type(BF16), packed)
    assert preshuffle(packed) is packed
    assert set(packed.state_dict()) <= {"values", "scale", "zero_point"}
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


def aiter_shuffled(plain, height=16):
    (rows, columns), word = plain.shape, 16 // plain.element_size()
    n, k = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    places = (((n // height) * (columns // word) + k // word) * height + n % height) * word + k % word
    return plain.flatten()[places.flatten().argsort()].view(rows, columns)


@pytest.mark.parametrize("layout", [(16, 16), (32, 16), (32, 32)])
@pytest.mark.parametrize("dtype", [BF16, FP8, torch.int8])
def test_from_aiter(dtype, layout):
    plain, scale = randn(64, 128, dtype=dtype), None if dtype == BF16 else positive(64, 1)
    packed = PackedWeight.from_aiter(aiter_shuffled(plain, layout[0]), scale, layout=layout)
    assert_same_weight(packed, preshuffle(plain, scale=scale))
    with pytest.raises(ValueError, match=f"multiples of {layout[0]}"):
        PackedWeight.from_aiter(plain[: layout[0] * 3 // 2], scale, layout=layout)
    with pytest.raises(ValueError, match="layout must be one of"):
        PackedWeight.from_aiter(plain, scale, layout=(8, 8))


@pytest.mark.parametrize("holds_240", [False, True])
def test_from_aiter_in_e4m3fnuz(holds_240):
    codes = torch.arange(256, dtype=torch.uint8).repeat(16, 1)
    codes[:, [0x80] if holds_240 else [0x7F, 0x80, 0xFF]] = 0
    plain, scale = codes.view(torch.float8_e4m3fnuz), positive(16, 1)
    real = PackedWeight.from_aiter(aiter_shuffled(codes).view(plain.dtype), scale).dequantize()
    exact = plain.float().abs() >= (2**-6 if holds_240 else 0)
    assert torch.equal(real[exact], (plain.float() * scale)[exact])
    assert ((real - plain.float() * scale).abs() <= 1.001 * 2**-10 * scale).all()


@pytest.mark.parametrize(("groups", "padded_rows"), [(16, 64), (3, 256)])
def test_from_flydsl_in_fp4(groups, padded_rows):
    codes, scale = (torch.randint(200, (48, width), dtype=torch.uint8) for width in (16 * groups, groups))
    n, g = torch.meshgrid(torch.arange(48), torch.arange(groups), indexing="ij")
    tiles = -(-groups // 8)
    shuffled = torch.full((padded_rows, 8 * tiles), 255, dtype=torch.uint8)
    within = 64 * (g % 4) + 4 * (n % 16) + 2 * (g % 8 // 4) + n % 32 // 16
    shuffled.view(-1)[(n // 32 * tiles + g // 8) * 256 + within] = scale
    packed = PackedWeight.from_aiter(aiter_shuffled(codes), shuffled)
    assert_same_weight(packed, preshuffle(codes, quant="mxfp4", scale=scale))
    with pytest.raises(ValueError, match="whole tiles"):
        PackedWeight.from_aiter(aiter_shuffled(codes), scale)


@pytest.mark.parametrize("dtype", [BF16, FP8, torch.int8])
def test_a_gpu_holds_the_very_bytes_of_aiter(dtype):
    shuffled, scale = randn(3, 32, 128, dtype=dtype), None if dtype == BF16 else positive(3, 32)
    with backends.served_by(None, "cuda"):
        packed = PackedWeight.from_aiter(shuffled, scale)
    assert torch.equal(packed._panels.flatten(), shuffled.view(torch.int8).flatten())


@every_kind
@pytest.mark.parametrize(("heights", "device_type"), [((32, 16, 5), "cpu"), ((20, 16), "cpu"), ((16, 40), "npu")])
def test_stacking_keeps_every_value(kind, heights, device_type):
    with backends.served_by(None, device_type):
        parts = [make_weight(n, 300, kind, BF16) for n in heights]
        assert same_bits(PackedWeight._stacked(parts).dequantize(), torch.cat([part.dequantize() for part in parts]))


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
    (values, scale), options = grouped.unpack(), {"quant": grouped.quant, "group_size": grouped._group_size}
    assert grouped.shape == (3, 150, 200)
    assert values.shape == (3, 150, 100 if grouped.quant == "mxfp4" else 200)
    for index, real in enumerate(grouped.dequantize()):
        options["zero_point"] = None if grouped.zero_point is None else grouped.zero_point[index]
        matrix = packed_weight.pack(values[index], None if scale is None else scale[index], **options, k=200)
        assert torch.equal(matrix.dequantize(), real)
    with pytest.raises(ValueError, match=r"must have shape \[N, K\], got \[3, 150, 200\]"):
        grouped.rows(torch.tensor([0]))


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("packed_weights_format_1.pt", 7),
        ("grouped_weights_format_1.pt", 7),
        ("packed_weights_format_2.pt", 6),
        ("packed_weights_format_3.pt", 4),
        ("packed_weights_format_4.pt", 15),
    ],
)
def test_saved_files_still_open(name, count):
    saved = torch.load(Path(__file__).parent / "data" / name)
    assert len(saved) == count
    for packed, real in saved.values():
        assert torch.equal(packed.dequantize(), real)


@every_kind
def test_a_weight_survives_plain_pickle(kind):
    weight = make_weight(3, 8, kind, BF16)
    assert_same_weight(pickle.loads(pickle.dumps(weight)), weight)


def test_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="saved in format 99"):
        packed_weight._rebuild(99, randn(2, 2), None, None, 32)


CODES, ONES = torch.ones(4, 4, dtype=torch.uint8), torch.ones(4, 1)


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
        (CODES, {"quant": "uint4", "scale": ONES}, "zero_point must be given"),
        (CODES * 16, {"quant": "uint4", "scale": ONES, "zero_point": ONES.byte()}, "from 0 to 15 for uint4, got 16"),
        (CODES, {"quant": "uint4", "scale": ONES, "zero_point": -ONES.long()}, "zero points .* from 0 to 15 .* got -1"),
        (CODES, {"quant": "uint4", "scale": ONES, "zero_point": CODES}, r"zero_point must have shape \[4, 1\]"),
        (torch.ones(4, 4), {"quant": "uint4", "zero_point": ONES.byte()}, "zero_point must be None unless"),
        (CODES, {"quant": "mxfp4", "scale": ONES}, "scale must be uint8 or float8_e8m0fnu, got float32"),
        (CODES, {"quant": "mxfp4", "scale": ONES.byte() * 255}, "scales of weight must be finite"),
        (CODES.char(), {"scale": ONES * torch.nan}, "scales of weight must be finite"),
        (CODES.char(), {"quant": "int4", "scale": ONES * torch.inf}, "scales of weight must be finite"),
        (torch.ones(4, 4), {"quant": "mxfp4", "group_size": 64}, "group_size must be 32 for mxfp4, got 64"),
        (preshuffle(torch.ones(4, 4)), {"quant": "int8"}, "must be a plain tensor"),
    ],
)
def test_bad_arguments(weight, options, message):
    with pytest.raises(ValueError, match=f"preshuffle: .*{message}"):
        fusedops.preshuffle(weight, **options)


@every_kind
@pytest.mark.parametrize("groups", [(), (2,)])
def test_a_module_that_holds_one_saves_and_loads_it(kind, groups):
    saved, other = (torch.nn.ModuleDict({"w": make_weight(20, 200, kind, BF16, groups)}) for _ in range(2))
    assert "w.values" in saved.state_dict()
    other.load_state_dict(saved.state_dict())
    assert_same_weight(other["w"], saved["w"])
    with pytest.raises(RuntimeError, match=r'Missing key.*"w\.values"'):
        other.load_state_dict({})
    assert other.load_state_dict({}, strict=False).missing_keys == list(saved.state_dict())
    for key in saved.state_dict():
        partial = {name: tensor for name, tensor in saved.state_dict().items() if name != key}
        assert other.load_state_dict(partial, strict=False).missing_keys == [key]
    assert_same_weight(other["w"], saved["w"])
    with pytest.raises(RuntimeError, match=r"w\.values: .* must have shape"):
        other.load_state_dict(saved.state_dict() | {"w.values": saved.state_dict()["w.values"][..., 1:, :]})
