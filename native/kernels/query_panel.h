// The products of attention on vectors, whose left side is a panel with a query in each lane.
#pragma once

#include "kernels/attention.h"
#include "kernels/panel.h"

namespace adjudge::ISA {

// Covers `count` outputs with tiles: full ones, then fours, then single ones.
template <class Body>
INLINE void for_tiles(int count, const Body& body) {
  constexpr int kTileRows = kTileSums / 2;
  int i = 0;
  for (; i + kTileRows <= count; i += kTileRows) body(i, Tile<kTileRows, 2>{});
  for (; i + 4 <= count; i += 4) body(i, Tile<4, 2>{});
  for (; i < count; ++i) body(i, Tile<1, 2>{});
}

// products [count][kPanelRows] become those of a panel [size][kPanelRows] with each of `count` rows.
inline void multiply_panel(const float* panel, const float* rows, ptrdiff_t stride, int count, int size,
                           float* products) {
  for_tiles(count, [&](int j, auto tile) __attribute__((always_inline)) {
    for (int k = 0; k < size; ++k) tile.multiply_add(panel + k * kPanelRows, rows + j * stride + k, stride);
    tile.merge_into(products + j * kPanelRows, [](float*, Vec sum, int) { return sum; });
  });
}

// Writes `mixed` [head_size][kPanelRows] over each query's total. `features` is room for kLanes rows of a head.
inline void write_panel(const AttentionTask& task, const float* mixed, const Vec (&total)[2], int row, int rows,
                        Vec* features) {
  for (int v = 0; v * kLanes < rows; ++v) {
    const Vec inverse = 1.0f / total[v];
    for (int k = 0; k < task.op.head_size; ++k) features[k] = load(mixed + k * kPanelRows + v * kLanes) * inverse;
    task.write_lanes(features, row + v * kLanes, min(kLanes, rows - v * kLanes));
  }
}

}  // namespace adjudge::ISA
