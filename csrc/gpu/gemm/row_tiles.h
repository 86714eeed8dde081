// Cuts the rows of x into tiles. In a grouped GEMM no tile spans two groups, and only the device knows their sizes.
#pragma once

#include "gpu/lanes.h"

namespace fusedops::gpu {

// Up to a tile's height of rows that share a weight. Where none serves them, `weight` is -1.
template <typename Index>
struct RowTile {
  Index first, weight;
  int count;
};

FUSEDOPS_DEVICE int64_t group_size(const View& sizes, int64_t group, int64_t rows) {
  return clamped(sizes.index(group), 0, rows);
}

// The most tiles that the groups can need, whatever their sizes. The rows after the last count as one more group.
inline int64_t row_tile_bound(const GemmParams& p, int height) {
  return p.grouped ? smaller(p.m / height + p.groups.count + 1, p.m) : ceil_div(p.m, height);
}

// Finds tile number `slot` among `m` rows. A slot past the last tile has no rows. The whole warp must call this, since
// each lane counts the rows and tiles of a few of the groups.
template <typename Index>
FUSEDOPS_DEVICE RowTile<Index> find_row_tile(bool grouped, const RowGroups& groups, Index m, Index slot, int height) {
  const auto rows_in_tile = [&](Index left) -> int { return clamped(left, 0, height); };
  if (!grouped) return {slot * height, 0, rows_in_tile(m - slot * height)};
  const auto tiles_for = [&](Index rows) -> Index { return std::make_unsigned_t<Index>(rows + height - 1) / height; };
  const Index per_lane = static_cast<Index>(groups.count) / kLanes + 1, first_group = lane_index() * per_lane;
  const Index end_group = smaller(first_group + per_lane, groups.count);
  Index row = 0, tiles = 0;
  FUSEDOPS_NO_UNROLL
  for (Index group = first_group; group < end_group; ++group) {
    const Index rows = group_size(groups.sizes, group, m - row);
    row += rows;
    tiles += tiles_for(rows);
  }
  row = smaller(sum_earlier_lanes(row), m);
  slot -= sum_earlier_lanes(tiles);

  // If the sizes add up to more than `m`, the count above is too high, but only for groups that have no rows left
  // anyway.
  RowTile<Index> found = {};
  FUSEDOPS_NO_UNROLL
  for (Index group = first_group; group < end_group && slot >= 0; ++group) {
    const Index rows = group_size(groups.sizes, group, m - row), weight = group - static_cast<Index>(groups.first);
    const bool served = weight >= 0 && weight < static_cast<Index>(groups.weights);
    found = {row + slot * height, served ? weight : -1, rows_in_tile(rows - slot * height)};
    row += rows;
    slot -= tiles_for(rows);
  }
  if (lane_index() == kLanes - 1 && slot >= 0) found = {row + slot * height, -1, rows_in_tile(m - row - slot * height)};
  const int finder = max_lanes(found.count > 0 ? lane_index() : 0);
  return {shuffle(found.first, finder), shuffle(found.weight, finder), shuffle(found.count, finder)};
}

}  // namespace fusedops::gpu
