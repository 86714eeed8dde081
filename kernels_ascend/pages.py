"""Walks a row's keys a tile at a time. A tile never spans two pages, so each is one copy."""

import triton
import triton.language as tl

from .tiles import const, load_index


@triton.jit
def _tile_holding(position, page_size, POSITIONS: const):
    return position // page_size * tl.cdiv(page_size, POSITIONS) + position % page_size // POSITIONS


@triton.jit
def tiles_covering(begin, end, page_size, POSITIONS: const):
    """The first of the tiles that hold positions `begin` to `end`, and their number."""
    first = _tile_holding(begin, page_size, POSITIONS)
    return first, tl.where(begin < end, _tile_holding(end - 1, page_size, POSITIONS) + 1 - first, 0)


@triton.jit
def locate(tile, begin, end, row, block_table, table_stride, pages, page_size, POSITIONS: const):
    """The part of a tile that lies between `begin` and `end`: its page, first slot, first position and length."""
    tiles_per_page = tl.cdiv(page_size, POSITIONS)
    block, tile_slot = tile // tiles_per_page, tile % tiles_per_page * POSITIONS
    slot = tl.maximum(tile_slot, begin - block * page_size)
    count = tl.minimum(tl.minimum(tile_slot + POSITIONS, page_size), end - block * page_size) - slot
    page = row if block_table is None else load_index(block_table + row * table_stride + block, 0, pages - 1)
    return page, slot, block * page_size + slot, count
