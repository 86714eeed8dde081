"""Every tile and chunk size.

A 910B's vector core has a 192 KB buffer. Its cube core has 64 KB for each operand and 128 KB for the sums, behind a
512 KB staging buffer. The compiler doubles whatever a loop loads or stores, to overlap copies with arithmetic.
"""

from typing import NamedTuple

from triton import next_power_of_2

from fusedops.sizes import ceil_div
from fusedops.weights.layout import CUBE_WORD_INPUTS

# The core counts of the largest 910B. They decide how finely work is cut; the grid follows the device at hand.
CUBE_CORES = 24
VECTOR_CORES = 48

FRACTAL = 16  # The cube unit's smallest matrix has this many rows.

GEMM_CHUNK_BLOCKS = 8  # Blocks of columns that the cores work on together.
# The bytes of each row in one step along K. Two steps of the widest tile take 384 KB to stage.
GEMM_DEPTH_BYTES = 512
GEMM_ROWS = 128
# A tile of 128 by 256 fp32 sums fills the cube core's buffer for them.
GEMM_COLUMNS = (64, 256)
GEMM_DECODE_COLUMNS = (32, 128)
GEMM_WIDENED_COLUMNS = 64  # The vector core's buffer holds no more of a weight on its way to the cube unit,
GEMM_DECODED_X = (64, 128)  # and beside them, no more rows by inputs of an 8-bit x.
SWIGLU_GEMM_COLUMNS = 64  # The vector core holds a tile of gates while the cube unit multiplies their ups.

NORM_ELEMENTS = 4096
NORM_COLUMNS = (128, 4096)

SWIGLU_ELEMENTS = 4096
SWIGLU_BACKWARD_ELEMENTS = 2048
SWIGLU_COLUMNS = (128, 512)
EXPERTS_AT_ONCE = 64

# The router's logits in a tile, which holds whole rows.
ROUTING_LOGITS = 2048
# The length of a tile of a token's features, or of the routes being counted.
ROUTING_RUN = 2048

ROPE_PAIRS = 64
ROPE_TOKENS = 16
CACHE_WRITE_HEADS = 16

DECODE_HEADS = FRACTAL
DECODE_SPLIT_POSITIONS = 512  # A shorter split would not repay its share of the merge.
DECODE_POSITIONS = 256  # Each tile costs three exchanges between the units, so tiles are as long as fit.
PREFILL_POSITIONS = 128
# The elements in a tile of scores, and in a tile of weighted values.
PREFILL_ELEMENTS = 8192
ATTENTION_KV_BYTES = 64 << 10
# The elements in a tile of K or V that the vector unit decodes or masks.
ATTENTION_STAGED_ELEMENTS = 8192

DELTA_CHUNK = FRACTAL
# The elements in a tile of the delta rule's state.
DELTA_ELEMENTS = 4096
DELTA_BACKWARD_ELEMENTS = 2048  # The backward pass holds the state's gradient too.


class Tile(NamedTuple):
    ROWS: int
    COLUMNS: int

    def tasks(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.ROWS) * ceil_div(columns, self.COLUMNS)


class GemmTile(NamedTuple):
    ROWS: int
    COLUMNS: int
    DEPTH: int

    def tasks(self, rows: int, columns: int) -> int:
        return Tile(self.ROWS, self.COLUMNS).tasks(rows, columns)


def covering(size: int, least: int, most: int) -> int:
    """The smallest power of two that holds `size`, within bounds."""
    return min(max(next_power_of_2(size), least), most)


def gemm_tile(
    rows: int, columns: int, element_bytes: int, decodes_x: bool = False, widens_weight: bool = False
) -> GemmTile:
    """For operands that reach the cube unit with `element_bytes` each. Tiles narrow until every core has work."""
    depth = min(GEMM_DEPTH_BYTES // element_bytes, CUBE_WORD_INPUTS)
    if rows <= FRACTAL:
        height, (narrowest, widest) = FRACTAL, GEMM_DECODE_COLUMNS
    else:
        height, depth = GEMM_DECODED_X if decodes_x else (GEMM_ROWS, depth)
        narrowest, widest = GEMM_COLUMNS
    share = columns * ceil_div(rows, height) // (2 * CUBE_CORES)
    return GemmTile(height, covering(share, narrowest, GEMM_WIDENED_COLUMNS if widens_weight else widest), depth)


def norm_tile(width: int) -> Tile:
    columns = covering(width, *NORM_COLUMNS)
    return Tile(NORM_ELEMENTS // columns, columns)


def swiglu_tile(width: int, elements: int = SWIGLU_ELEMENTS) -> Tile:
    narrow, wide = SWIGLU_COLUMNS
    columns = narrow if width <= narrow else wide
    return Tile(elements // columns, columns)


def routing_tile(experts: int) -> Tile:
    columns = covering(experts, 128, ROUTING_LOGITS)
    return Tile(ROUTING_LOGITS // columns, columns)


def attention_tile(head_dim: int, page_size: int, element_bytes: int, staged: bool, positions: int) -> Tile:
    """Up to `positions` by the features of K and V. A tile never spans two pages."""
    features = covering(head_dim, 32, 256)
    elements = ATTENTION_STAGED_ELEMENTS if staged else ATTENTION_KV_BYTES // element_bytes
    most = min(positions, elements // features)
    return Tile(covering(page_size, FRACTAL, most), features)


def decode_splits(unsplit_tasks: int, capacity: int) -> int:
    """Enough to give each core two tasks, which evens out rows of different lengths."""
    return max(min(ceil_div(2 * CUBE_CORES, max(unsplit_tasks, 1)), capacity // DECODE_SPLIT_POSITIONS), 1)


def prefill_tokens(kv_tile: Tile) -> int:
    return PREFILL_ELEMENTS // max(kv_tile.COLUMNS, PREFILL_POSITIONS)


def delta_tile(key_dim: int, elements: int = DELTA_ELEMENTS) -> Tile:
    """All of a state's rows, and some of its columns. There are few sizes, since each takes seconds to compile."""
    rows = covering(key_dim, 64, 256)
    return Tile(rows, max(elements // rows, FRACTAL))
