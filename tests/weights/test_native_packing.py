"""The native code that packs a CPU's weights gives the very bits of the PyTorch code."""

import contextlib
import functools
import operator
import platform

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checkpoints import make_model
from support.gguf_files import TYPES, random_blocks, write_gguf
from support.inputs import BF16, FLOATS
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fusedops import PackedWeight, models, preshuffle
from fusedops.checker import Checker
from fusedops.checkpoints.gguf.header import TensorInfo
from fusedops.checkpoints.gguf.tensors import GgufTensors, View, open_matrix
from fusedops.checkpoints.packing import Packer, Piece
from fusedops.weights import layout
from fusedops.weights.filling import converted
from fusedops.weights.formats import FORMATS, GGUF_FORMATS, GROUPED_QUANTS, QUANT_FORMATS, WeightRows, joined
from fusedops.weights.quantizers import quantize

CPU = torch.device("cpu")
seeds = st.integers(0, 2**32)
briefly = settings(max_examples=settings().max_examples // 4)


class NativeCalls(TorchDispatchMode):
    """Notes each of the packing ops that ran to the end without meeting a bad value."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.namespace == "fusedops_runtime" and function._opname.startswith("pack_") and result is not False:
            self.names.add(function._opname)
        return result


class SumsAsOnX86(TorchFunctionMode):
    """PyTorch adds up a group in an order that depends on its vectors' width. The native code always has this one."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.Tensor.sum:
            return function(*args, **(kwargs or {}))
        total = args[0].unflatten(-1, (-1, 4, 8))
        for dim in (-3, -2, -1):
            total = functools.reduce(operator.add, total.unbind(dim))
        return total[..., None]


def reference_rows(weight, quant, group_size=32):
    with contextlib.nullcontext() if platform.machine() == "x86_64" else SumsAsOnX86():
        return quantize(weight, quant, group_size, Checker("reference"), "weight")


def assert_holds(weight, rows):
    """Every byte, the padding included, is the one that the PyTorch code stores."""
    words = layout.for_device(rows.format, CPU)
    panels = torch.empty(words.shape(*rows.values.shape), dtype=torch.int8)
    words.store(panels, rows.values)
    assert torch.equal(weight._panels, panels)
    if rows.scales is not None:
        bits, _ = layout.encode_scales(
            rows.scales.to(FORMATS[rows.format].holding(rows.scales.dtype)), rows.zero_points
        )
        assert torch.equal(weight._scale_bits, layout.to_panels(bits).mT)


def in_strides(tensor, kind):
    if kind == "transposed":
        return tensor.T.contiguous().T
    if kind == "contiguous":
        return tensor
    n, k = tensor.shape
    room = tensor.new_empty(2 * n, 2 * k + 3)
    return (room[::2, 1 : k + 1] if kind == "offset" else room[:n, 3::2]).copy_(tensor)


def random_bits(n, k, dtype):
    return torch.randint(256, (n, k * dtype.itemsize), dtype=torch.uint8).view(dtype)


def awkward_floats(n, k, dtype):
    """Each row is of another kind."""
    normal, limits = torch.randn(n, k), torch.finfo(dtype)
    steps = torch.randint(-32, 33, (n, k))
    kinds = [
        normal / 50,
        normal**3,
        normal.abs(),
        -normal.abs(),
        normal * 0,  # Zeros of both signs.
        normal * (torch.rand(n, k) < 0.05),
        normal.sign(),  # The largest and the smallest tie.
        steps / 4,  # Many lie halfway between two codes.
        (steps + 0.5).index_fill(1, torch.tensor(0), 127),
        torch.ones(n, k),
        normal * limits.tiny,
        steps * limits.tiny * limits.eps,
        normal.clamp(-1, 1) * limits.max,
        random_bits(n, k, dtype).float().nan_to_num(0, 0, 0),
    ]
    return torch.stack(kinds)[torch.randperm(n * len(kinds))[:n] % len(kinds), torch.arange(n)].to(dtype)


strides = st.sampled_from(["contiguous", "offset", "spread", "transposed"])
heights, widths = st.integers(1, 70), st.one_of(st.integers(1, 300), st.sampled_from([32, 128, 640]))


@pytest.mark.parametrize("quant", QUANT_FORMATS)
@given(
    n=heights, k=widths, dtype=st.sampled_from(FLOATS), group=st.sampled_from([32, 64, 128]), kind=strides, seed=seeds
)
def test_quantizing(quant, n, k, dtype, group, kind, seed):
    torch.manual_seed(seed)
    weight, group = in_strides(awkward_floats(n, k, dtype), kind), group if quant in GROUPED_QUANTS else 32
    with NativeCalls() as calls:
        packed = preshuffle(weight, quant=quant, group_size=group)
    assert calls.names == {"pack_quantized"}
    assert_holds(packed, reference_rows(weight, quant, group))


def test_the_stand_in_for_sum_gives_the_native_bits():
    """It serves only where the processor is not x86-64, so this runs it everywhere."""
    weight = torch.randn(512, 2048)
    with SumsAsOnX86():
        expected = quantize(weight, "int5", 64, Checker("reference"), "weight")
    assert_holds(preshuffle(weight, quant="int5", group_size=64), expected)


@pytest.mark.parametrize(("quant", "group"), [("int4", 32), ("int6", 64), ("uint4", 128), ("mxfp4", 32)])
def test_a_large_weight_on_any_number_of_threads(quant, group, set_threads):
    """Another order of adding would change very few scales. This also takes several chunks."""
    weight = torch.randn(4200, 1024, dtype=BF16)
    expected = joined([reference_rows(rows, quant, group) for rows in weight.split(256)])
    for threads in (1, 3):
        set_threads(threads)
        assert_holds(preshuffle(weight, quant=quant, group_size=group), expected)


@pytest.mark.parametrize("quant", QUANT_FORMATS)
@briefly
@given(n=heights, k=widths, dtype=st.sampled_from(FLOATS), bad=st.sampled_from(["inf", "-inf", "nan"]), place=seeds)
def test_a_value_that_is_not_finite_is_refused_anywhere(quant, n, k, dtype, bad, place):
    weight = torch.ones(n, k, dtype=dtype)
    weight.view(-1)[place % (n * k)] = float(bad)
    with pytest.raises(ValueError, match="preshuffle: weight must be finite to be quantised"):
        preshuffle(weight, quant=quant)


@pytest.mark.parametrize("weight_format", FORMATS)
@briefly
@given(n=heights, k=widths, kind=strides, seed=seeds)
def test_values_that_have_their_format_already(weight_format, n, k, kind, seed):
    """The floats are any bits, with infinities and NaNs among them."""
    torch.manual_seed(seed)
    row = FORMATS[weight_format]
    codes = torch.randint(1 << min(row.bits, 8), (n, k)) + row.lowest_value
    values = in_strides(codes.to(row.dtype) if row.bits < 8 else random_bits(n, k, row.dtype), kind)
    with NativeCalls() as calls:
        packed = PackedWeight([n], lambda i, j: WeightRows(weight_format, values[i:j]))
    assert calls.names == {"pack_values"}
    assert_holds(packed, WeightRows(weight_format, values))


def stored_matrix(path, kind, blocks, k, offset=0, **orders):
    path.write_bytes(bytes(offset) + blocks.tobytes())
    shape = (len(blocks), k)
    view = View("w", TensorInfo(path, offset, kind, shape, blocks.shape[1]), shape, **orders)
    return open_matrix(GgufTensors(path, {"w.weight": view}), "w.weight", shape)


def packed_pieces(matrix, spans, columns):
    pieces = [Piece(matrix, rows, columns, "w", rows.start) for rows in spans]
    return Packer(CPU, BF16, False, 32).pack(pieces, None)[0]


@pytest.mark.parametrize("kind", TYPES)
def test_the_blocks_of_a_gguf(kind, tmp_path):
    block = max(FORMATS[GGUF_FORMATS[kind]].groups)

    @briefly
    @given(n=heights, count=st.integers(1, 4), first=st.integers(0, 2), shuffled=st.booleans(), seed=seeds)
    def check(n, count, first, shuffled, seed):
        torch.manual_seed(seed)
        k, columns = (first + count) * block, range(first * block, (first + count) * block)
        inputs = torch.arange(k).view(-1, block)[torch.randperm(first + count)].flatten()
        orders = {"rows": torch.randperm(n), "columns": inputs} if shuffled else {}
        matrix = stored_matrix(tmp_path / str(seed), kind, random_blocks(kind, (n, k)), k, seed % 5000, **orders)
        with NativeCalls() as calls:
            packed = packed_pieces(matrix, [range(n)], columns)
        assert calls.names == {"pack_blocks"}
        assert_holds(packed, converted(matrix.weight_rows(range(n), columns)))

    check()


@pytest.mark.parametrize("seam", [1, 16, 21, 49])
def test_pieces_may_meet_within_a_panel(seam, tmp_path):
    matrix, columns = stored_matrix(tmp_path / "w", "Q4_K", random_blocks("Q4_K", (50, 256)), 256), range(256)
    packed = packed_pieces(matrix, [range(seam), range(seam, 50)], columns)
    assert_holds(packed, converted(matrix.weight_rows(range(50), columns)))


@pytest.mark.parametrize(("kind", "place"), [("Q4_1", 2), ("Q8_0", 0), ("Q5_K", 2), ("Q6_K", 208), ("IQ4_XS", 0)])
def test_a_scale_that_is_not_finite_is_refused(kind, place, tmp_path):
    blocks = random_blocks(kind, (19, 256))
    blocks[18, place : place + 2] = 0, 0xFC
    with pytest.raises(ValueError, match=r"load: the scales of w\.weight must be finite"):
        packed_pieces(stored_matrix(tmp_path / "w", kind, blocks, 256), [range(19)], range(256))


def test_a_file_that_shrinks_after_it_is_opened(tmp_path):
    matrix = stored_matrix(tmp_path / "w", "Q8_0", random_blocks("Q8_0", (19, 32)), 32)
    (tmp_path / "w").write_bytes(bytes(100))
    with pytest.raises(ValueError, match="was cut off while it was being read"):
        packed_pieces(matrix, [range(19)], range(32))


def test_loading_takes_the_native_route_and_keeps_nothing_of_the_file(tmp_path):
    reference = make_model(head_dim=32, hidden_size=64, intermediate_size=96)
    reference.save_pretrained(tmp_path)
    file = write_gguf(reference, tmp_path / "model.gguf", lambda _: "Q8_0")
    sources = {"pack_values": (tmp_path, None), "pack_quantized": (tmp_path, "int4"), "pack_blocks": (file, None)}
    loaded = []
    for name, (source, quant) in sources.items():
        with NativeCalls() as calls:
            loaded.append(models.load(source, quant=quant))
        assert calls.names == {name}
    before = [model.generate([[1, 2, 3]], 4) for model in loaded]
    for path in (file, tmp_path / "model.safetensors"):
        path.write_bytes(bytes(path.stat().st_size))
    assert [model.generate([[1, 2, 3]], 4) for model in loaded] == before
