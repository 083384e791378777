// How a round of GEMMs on tiles is cut into tasks. A task is a panel of 32 rows of weights for a run of tokens.
#pragma once

#include "kernels/x86/tile_epilogue.h"
#include "kernels/x86/tile_weights.h"

namespace adjudge::ISA {

constexpr int kMostStagedTiles = 192;  // of a panel: a depth of 1,024 in three parts

// What decides how much of a GEMM fits the cache.
struct Operands {
  int steps;         // of depth
  int token_parts;   // tiles for each step of 16 tokens
  int staged_parts;  // the same for 16 rows of weights, or 0 if they are not staged
};

// Where one product's tasks, packed tokens and sums between slices start.
struct Share {
  int first_task, runs, panels, tiles, first_tile;
  ptrdiff_t first_sums;
};

struct TileTask {
  const Gemm* gemm;  // null past the last task
  const Share* share;
  int panel, first_tile, end_tile;
};

class TileSchedule {
 public:
  TileSchedule(GemmGroup group, Operands operands, int threads)
      : group_(group), operands_(operands), threads_(threads) {
    for (int i = 0; i < group.count; ++i) panels_ += panels_of(group.items[i]);
    slice_steps = best_slice_steps();
    totals = share_out(nullptr);
  }

  // `shares` has room for one of each product. The methods below need it.
  void keep_in(Share* shares) { share_out(shares_ = shares); }

  // Tasks go by product, then run, then panel, so that a thread keeps to the same tokens.
  TileTask operator[](int index) const {
    if (index >= totals.first_task) return {};
    const int found = gemm_at(&Share::first_task, index);
    const Share& share = shares_[found];
    const int run = (index - share.first_task) / share.panels, panel = (index - share.first_task) % share.panels;
    // Runs start at whole blocks of two tiles, unless there are more runs than those.
    const int unit = share.runs > divide_up(share.tiles, 2) ? 1 : 2, units = divide_up(share.tiles, unit);
    const auto start = [&](int64_t i) { return min(share.tiles, unit * int(i * units / share.runs)); };
    return {group_.items + found, &share, panel, start(run), start(run + 1)};
  }

  // The task whose product and share a tile of packed tokens belongs to.
  TileTask owner_of(int tile) const { return (*this)[shares_[gemm_at(&Share::first_tile, tile)].first_task]; }

  int slice_steps;  // the depth of a round of tasks
  Share totals;     // where a further product would start

 private:
  // Processors with AMX have 2 MiB of L2 cache. Tokens and staged weights leave a third to what passes through.
  static constexpr int kCachedTiles = 1400;

  static int panels_of(const Gemm& gemm) { return divide_up(gemm.out.width, Epilogue::panel_columns(gemm)); }

  // Each run reads the weights again, and each slice of depth the sums so far, so shallow slices allow few runs.
  // A slice takes up its sums exactly where the last left them, so the cuts do not change a bit.
  int best_slice_steps() const {
    constexpr int kLeastSteps = 16, kSumLinesPerToken = 4;  // a panel's sums are written, and read back from afar
    const int tiles = divide_up(group_.items[0].out.rows, kLanes), steps = operands_.steps;
    const int fewest = divide_up(steps, kMostStagedTiles / (kPanelHalves * max(1, operands_.staged_parts)));
    int best = 0;
    int64_t least = INT64_MAX;
    for (int slices = fewest; slices <= max(fewest, steps / kLeastSteps); ++slices) {
      const int64_t weight_lines = int64_t(cached_runs(tiles, divide_up(steps, slices))) * steps * 2 * kTileRows;
      const int64_t lines = weight_lines + int64_t(slices - 1) * tiles * kLanes * kSumLinesPerToken;
      if (lines < least) least = lines, best = divide_up(steps, slices);
    }
    return best;
  }

  int cached_runs(int tiles, int steps) const {
    const int blocks = (kCachedTiles / (2 * steps) - 2 * max(1, operands_.staged_parts)) / operands_.token_parts;
    return divide_up(tiles, 2 * max(1, blocks));
  }

  // The fewest runs that fit the cache and keep the threads busy for most of the round.
  int runs_for(int tiles) const {
    const int least = cached_runs(tiles, slice_steps);
    if (panels_ * least >= 8 * threads_) return least;
    int best = least, shortest = INT32_MAX;
    for (int runs = least; runs <= min(tiles, 4 * threads_); ++runs) {
      const int unit = runs > divide_up(tiles, 2) ? 1 : 2,
                longest = min(tiles, unit * divide_up(divide_up(tiles, unit), runs));
      const int span = divide_up(panels_ * runs, threads_) * longest;
      if (10 * int64_t(span) < 9 * int64_t(shortest)) shortest = span, best = runs;
    }
    return best;
  }

  Share share_out(Share* shares) const {
    Share next{};
    for (int i = 0; i < group_.count; ++i) {
      const Gemm& gemm = group_.items[i];
      const bool sibling = i > 0 && !gemm.input_rows && gemm.first_input_row == group_.items[0].first_input_row;
      Share share = next;
      share.panels = panels_of(gemm);
      share.tiles = divide_up(gemm.out.rows, kLanes);
      share.runs = runs_for(share.tiles);
      if (sibling) share.first_tile = 0;
      if (shares) shares[i] = share;
      next.first_task += share.runs * share.panels;
      next.first_tile += sibling ? 0 : share.tiles;
      next.first_sums += ptrdiff_t(share.panels) * share.tiles;
    }
    return next;
  }

  // The last product whose `field` is at most `index`.
  int gemm_at(int Share::* field, int index) const {
    int found = 0;
    for (int count = group_.count; count > 1; count -= count / 2) {
      if (shares_[found + count / 2].*field <= index) found += count / 2;
    }
    return found;
  }

  const GemmGroup group_;
  const Operands operands_;
  const int threads_;
  int panels_ = 0;
  Share* shares_ = nullptr;
};

}  // namespace adjudge::ISA
