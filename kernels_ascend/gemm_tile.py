"""One tile of `x @ weight.T`, for every dtype and weight format. The dense and the grouped GEMMs share it.

Operands that the cube unit can multiply go straight to it. The vector unit first widens the others, exactly: to
16 bits where the scales can wait for the sums, and to fp32, scales applied, where they change along K.
"""

import triton
import triton.language as tl

from fusedops.weights import layout, scale_lines
from fusedops.weights.formats import FORMATS, WeightFormat

from . import e4m3, tiling
from .releases import extract_slice, insert_slice
from .tiles import const, load_run, load_tile, scaled_in_groups

CHUNK = const(tiling.GEMM_CHUNK_BLOCKS)
PANEL = const(layout.PANEL_WIDTH)
WORD = const(layout.CUBE_WORD_INPUTS)
NIBBLE_SPAN = const(layout.CUBE_NIBBLE_SPAN)
ZERO_POINT_MASK = const(layout.ZERO_POINT_MASK)
FP8_FORMAT, INT8_FORMAT = const(int(WeightFormat.FP8)), const(int(WeightFormat.INT8))
INT4_FORMAT, UINT4_FORMAT = const(int(WeightFormat.INT4)), const(int(WeightFormat.UINT4))
MXFP4_FORMAT = const(int(WeightFormat.MXFP4))
INT4_LOWEST = const(FORMATS[WeightFormat.INT4].lowest_value)
RUN = const(scale_lines.RUN)
# GGUF's formats all have int8 codes here, so FORMAT is this number plus a bit for each field of their ScaleLines.
GGUF_FORMAT, OFFSET_LINES, MULTIPLIER_LINES, HALVES = const(64), const(1), const(2), const(4)


@triton.jit
def _x_tile(x, stride, scales, scale_stride, rows, step, k, ROWS: const, DEPTH: const, FP8: const, GROUP: const):
    tile = load_tile(x + step, stride, rows, k - step, ROWS, DEPTH)
    if FP8:
        tile = e4m3.decode(tile)
    if GROUP:
        factors = load_tile(scales + step // GROUP, scale_stride, rows, tl.cdiv(k - step, GROUP), ROWS, DEPTH // GROUP)
        tile = scaled_in_groups(tile, factors)
    return tile


@triton.jit
def _nibble_tile(word, stride, columns, step, k, COLUMNS: const):
    """Returns the codes as int16 from 0 to 15. The bytes hold the first inputs in their low nibbles, and the next in
    their high ones."""
    pairs = load_tile(word + step % WORD // 2, stride, columns, k - step, COLUMNS, NIBBLE_SPAN).to(tl.int16)
    tile = tl.zeros((COLUMNS, 2 * NIBBLE_SPAN), tl.int16)
    tile = insert_slice(tile, pairs, (0, 0), (COLUMNS, NIBBLE_SPAN), (1, 1))
    tile = insert_slice(tile, pairs >> 4, (0, NIBBLE_SPAN), (COLUMNS, NIBBLE_SPAN), (1, 1))
    return tile & 15


@triton.jit
def _widen_e2m1(codes):
    """Returns fp16. With its sign at the top and its other bits under the exponent, a code reads as 2^-14 of its
    value."""
    bits = ((codes << 12) >> 3) & ~0x7000  # The shift back copies the sign into three bits of the exponent.
    return bits.to(tl.float16, bitcast=True) * 16384


@triton.jit
def _scaled_weights(tile, scales, columns, step, k, GROUP: const, ZERO_POINTS: const):
    """Returns fp32. It works in slices, since reshaping the whole tile would make the slower vector unit transpose it,
    rather than the cube unit."""
    COLUMNS: const = tile.shape[0]
    SLICE: const = GROUP if tile.shape[1] > GROUP else GROUP // 2
    tile, panels, stride = tile.to(tl.float32), tl.cdiv(columns, PANEL), tl.cdiv(k, GROUP) * PANEL
    for offset in tl.static_range(0, tile.shape[1], SLICE):
        skipped = (step + offset) // GROUP * PANEL  # Scales are stored as [panels, groups, 16].
        factors = load_tile(scales + skipped, stride, panels, stride - skipped, COLUMNS // PANEL, PANEL)
        factors = tl.reshape(factors.to(tl.float32), (COLUMNS,))
        group = extract_slice(tile, (0, offset), (COLUMNS, SLICE), (1, 1))
        if ZERO_POINTS:
            bits = factors.to(tl.int32, bitcast=True)
            group -= (bits & ZERO_POINT_MASK).to(tl.float32)[:, None]
            factors = (bits & ~ZERO_POINT_MASK).to(tl.float32, bitcast=True)
        tile = insert_slice(tile, group * factors[:, None], (0, offset), (COLUMNS, SLICE), (1, 1))
    return tile


@triton.jit
def _scale_line(lines, index, stride, panels, COLUMNS: const):
    """Returns int16."""
    line = load_tile(lines + index * PANEL, stride, panels, stride - index * PANEL, COLUMNS // PANEL, PANEL)
    return tl.reshape(line, (COLUMNS,))


@triton.jit
def _gguf_weights(tile, lines, columns, step, k, GROUP: const, LINES: const):
    """The same for scales that lie in the lines of weights/scale_lines.py."""
    COLUMNS: const = tile.shape[0]
    OFFSETS: const = (LINES & OFFSET_LINES) > 0
    MULTIPLIERS: const = (LINES & MULTIPLIER_LINES) > 0
    SLICE: const = RUN // 2 if (LINES & HALVES) > 0 or tile.shape[1] == RUN else RUN
    per_group = _lines_per_group(GROUP, LINES)
    tile, panels, stride = tile.to(tl.float32), tl.cdiv(columns, PANEL), tl.cdiv(k, GROUP) * per_group * PANEL
    for start in tl.static_range(0, tile.shape[1], SLICE):
        first = (step + start) // GROUP * per_group
        scale = _scale_line(lines, first, stride, panels, COLUMNS).to(tl.float16, bitcast=True).to(tl.float32)
        if MULTIPLIERS:
            pair = _scale_line(lines, first + 1 + OFFSETS + (step + start) % GROUP // RUN, stride, panels, COLUMNS)
            is_second_half = (LINES & HALVES) > 0 and start % RUN > 0
            scale *= ((pair if is_second_half else pair << 8) >> 8).to(tl.float32)
        part = extract_slice(tile, (0, start), (COLUMNS, SLICE), (1, 1)) * scale[:, None]
        if OFFSETS:
            offset = _scale_line(lines, first + 1, stride, panels, COLUMNS).to(tl.float16, bitcast=True).to(tl.float32)
            if MULTIPLIERS:
                offset *= (pair >> 8).to(tl.float32)
            part += offset[:, None]
        tile = insert_slice(tile, part, (0, start), (COLUMNS, SLICE), (1, 1))
    return tile


@triton.jit
def _lines_per_group(GROUP: const, LINES: const):
    return 1 + ((LINES & OFFSET_LINES) > 0) + ((LINES & MULTIPLIER_LINES) > 0) * (GROUP // RUN)


@triton.jit
def _weight_tile(word, stride, scales, columns, step, k, COLUMNS: const, DEPTH: const, FORMAT: const, GROUP: const):
    if FORMAT == INT4_FORMAT:
        tile = _nibble_tile(word, stride, columns, step, k, COLUMNS) + INT4_LOWEST
    elif FORMAT == UINT4_FORMAT:
        tile = _nibble_tile(word, stride, columns, step, k, COLUMNS)
    elif FORMAT == MXFP4_FORMAT:
        tile = _widen_e2m1(_nibble_tile(word, stride, columns, step, k, COLUMNS))
    elif FORMAT == FP8_FORMAT:
        tile = e4m3.decode_finite(load_tile(word + step % WORD, stride, columns, k - step, COLUMNS, DEPTH))
    else:
        tl.static_assert(
            (FORMAT == 0 or FORMAT == INT8_FORMAT) or FORMAT >= GGUF_FORMAT, "this weight format has no widening"
        )
        tile = load_tile(word + step % WORD, stride, columns, k - step, COLUMNS, DEPTH)
    if FORMAT >= GGUF_FORMAT:
        tile = _gguf_weights(tile, scales, columns, step, k, GROUP, FORMAT - GGUF_FORMAT)
    elif GROUP:
        tile = _scaled_weights(tile, scales, columns, step, k, GROUP, FORMAT == UINT4_FORMAT)
    return tile


@triton.jit
def product(
    x, x_stride, x_scales, x_scale_stride, weight, weight_stride, word_stride, weight_scales,
    row, rows, column, columns, k,
    ROWS: const, COLUMNS: const, DEPTH: const, CUBE_DTYPE: const,
    X_FP8: const, X_GROUP: const, FORMAT: const, WEIGHT_GROUP: const, TRANSPOSED: const,
):  # fmt: skip
    """The fp32 tile at `row` and `column`. Past `rows` and `columns` it holds anything.

    `k` must not be 0: the cube unit works only on the extent that was loaded, and clears its sums as it multiplies.
    """
    x += row * x_stride
    weight += column if TRANSPOSED else column * weight_stride
    if x_scales is not None:
        x_scales += row * x_scale_stride
    if FORMAT >= GGUF_FORMAT:
        weight_scales += column * tl.cdiv(k, WEIGHT_GROUP) * _lines_per_group(WEIGHT_GROUP, FORMAT - GGUF_FORMAT)
    elif weight_scales is not None:
        weight_scales += column * tl.cdiv(k, WEIGHT_GROUP) if WEIGHT_GROUP else column

    sums = tl.zeros((ROWS, COLUMNS), tl.int32 if CUBE_DTYPE == tl.int8 else tl.float32)  # noqa: SIM300
    for step in range(0, k, DEPTH):
        left = _x_tile(x, x_stride, x_scales, x_scale_stride, rows, step, k, ROWS, DEPTH, X_FP8, X_GROUP)
        if TRANSPOSED:
            right = load_tile(weight + step * weight_stride, weight_stride, k - step, columns, DEPTH, COLUMNS)
            right = right.to(CUBE_DTYPE)
        else:
            word = weight + step // WORD * word_stride
            right = _weight_tile(
                word, weight_stride, weight_scales, columns, step, k, COLUMNS, DEPTH, FORMAT, WEIGHT_GROUP
            )
            right = tl.trans(right.to(CUBE_DTYPE))
        sums = tl.dot(left.to(CUBE_DTYPE), right, sums, out_dtype=sums.dtype)

    sums = sums.to(tl.float32)
    if x_scales is not None and not X_GROUP:
        sums *= load_run(x_scales, rows, ROWS)[:, None]
    if weight_scales is not None and not WEIGHT_GROUP:
        sums *= load_run(weight_scales, columns, COLUMNS)[None, :]
    return sums


@triton.jit
def place(task, rows, n, ROWS: const, COLUMNS: const):
    """A task's first row and column.

    Blocks of columns are handed out in chunks. All rows pass one chunk before the next, so the cores that run together
    find its weights, and each other's rows, in the L2 cache.
    """
    chunk_tasks = CHUNK * tl.cdiv(rows, ROWS)
    first_block, within = task // chunk_tasks * CHUNK, task % chunk_tasks
    blocks = tl.minimum(tl.cdiv(n, COLUMNS) - first_block, CHUNK)
    return within // blocks * ROWS, (first_block + within % blocks) * COLUMNS
