// GEMM in bf16 on AMX, with float32 sums.
//
// A task's tiles multiply its panel of weights by 32 tokens at a time. Between those instructions the vector units
// finish the block before, stage the next task's panel, and fetch the panel after that from memory.
#include "kernels/x86/tile_ops.h"
#include "kernels/x86/tile_schedule.h"
#include "kernels/x86/tile_weights.h"

namespace adjudge::ISA {
namespace {

// One product of a part of the weights and a part of the tokens. A term loads only what the one before it lacks.
struct Term {
  int weights, tokens;
};
constexpr Term kOneTerm[] = {{0, 0}};
constexpr Term kBf16Terms[] = {{0, 2}, {0, 1}, {0, 0}};
constexpr Term kF16Terms[] = {{2, 2}, {0, 1}, {0, 0}, {1, 0}};  // token_tiles.h says why four are enough
constexpr Term kF32Terms[] = {{2, 0}, {1, 0}, {1, 1}, {0, 1}, {0, 2}, {0, 0}};

struct TileBlock {
  const TileData* halves[kPanelHalves];
  const TileData* tokens;
  ptrdiff_t token_stride;
  int steps;
  const TileSums* earlier;  // the sums of the depth before, or null
  TileSums* sums;
};

struct TileWorkspace {
  TileData staged[2][kMostStagedTiles];
  TileSums sums[2][2];  // of the block that is being multiplied, and of the one that is being finished
  int current;          // which of `staged` the tiles read
  int ready_task;       // whose panel that holds between tasks
};

template <class Weights, const auto& kTerms>
class TileGemm {
 public:
  TileGemm(const Input& input, GemmGroup group, const Context& context)
      : input_(input),
        context_(context),
        pool_(context.pool),
        depth_(input.x.width / input.parts),
        steps_(divide_up(depth_, kTileDepth)),
        schedule_(group, {steps_, kTokenParts, kPacked ? 0 : Weights::kParts}, pool_.size()) {
    const ptrdiff_t stride = steps_ * kTokenParts;
    const size_t token_tiles = parts_of(input.x.layout) ? 0 : schedule_.totals.first_tile * stride;
    const size_t sums = schedule_.slice_steps < steps_ ? schedule_.totals.first_sums : 0;
    const size_t bytes = pool_.size() * sizeof(TileWorkspace) + token_tiles * sizeof(TileData) +
                         sums * sizeof(TileSums) + group.count * sizeof(Share);
    workspaces_ = reinterpret_cast<TileWorkspace*>(context.scratch.reserve(bytes / sizeof(float)));
    auto* const tiles = reinterpret_cast<TileData*>(workspaces_ + pool_.size());
    tokens_ = token_tiles ? TokenTiles{tiles, stride, kTokenParts} : TokenTiles::of(input.x);
    slice_sums_ = reinterpret_cast<TileSums*>(tiles + token_tiles);
    schedule_.keep_in(reinterpret_cast<Share*>(slice_sums_ + sums));
  }

  void run() {
    if (!parts_of(input_.x.layout)) pool_.for_each(schedule_.totals.first_tile, [&](int tile, int) { pack(tile); });
    for (first_step_ = 0; first_step_ < steps_; first_step_ += schedule_.slice_steps) {
      for (int thread = 0; thread < pool_.size(); ++thread) {
        workspaces_[thread].current = 0;
        workspaces_[thread].ready_task = -1;
      }
      pool_.for_each(schedule_.totals.first_task, [&](int task, int thread) { run_task(task, workspaces_[thread]); });
    }
  }

 private:
  static constexpr bool kPacked = std::is_same_v<Weights, PackedWeights>;
  static constexpr int kTermCount = sizeof kTerms / sizeof(Term), kTokenParts = kTermCount == 1 ? 1 : kMostParts;

  void pack(int tile) const {
    if (input_.x.layout == Layout::vectors) {
      const Vec* const features = vectors_of(input_.x, tile);
      return write_features([&](int k) { return features[k]; }, depth_, kTokenParts, tokens_.at(tile, 0));
    }
    const TileTask owner = schedule_.owner_of(tile);
    const int first = (tile - owner.share->first_tile) * kLanes, count = min(kLanes, owner.gemm->out.rows - first);
    const float* rows[kLanes];
    for (int i = 0; i < count; ++i) rows[i] = input_.row(owner.gemm->input_row(first + i));
    pack_tokens(rows, count, depth_, kTokenParts, tokens_.at(tile, 0));
  }

  // It has no depth if there is no such task.
  StoredPanel stored_panel(const TileTask& task) const {
    StoredPanel panel;
    panel.depth = task.gemm ? min(schedule_.slice_steps * kTileDepth, depth_ - first_step_ * kTileDepth) : 0;
    panel.rows[0] = panel.rows[kTileRows] = nullptr;
    if (!task.gemm) return panel;
    const Gemm& gemm = *task.gemm;
    const int columns = Epilogue::panel_columns(gemm),
              last = kPacked ? (gemm.out.width - 1) & -kTileRows : gemm.out.width - 1;
    for (int i = 0; i < kPanelRowCount; i += kPacked ? kTileRows : 1) {
      const int row = min(task.panel * columns + (i & (columns - 1)), last);
      panel.rows[i] = row_of(i < columns ? gemm.weight : gemm.gate, row) + first_step_ * Weights::kStepBytes;
    }
    return panel;
  }

  // A thread's next task is nearly always the one with the next number.
  void run_task(int index, TileWorkspace& workspace) const {
    const TileTask task = schedule_[index];
    const StoredPanel next = stored_panel(schedule_[index + 1]);
    const ptrdiff_t ahead = Epilogue::panel_columns(*task.gemm) * task.gemm->weight.row_bytes;
    TileData* const staged = workspace.staged[workspace.current];
    const TileData* halves[] = {staged, staged + Weights::kParts};
    if (kPacked || workspace.ready_task != index) {
      const StoredPanel own = stored_panel(task);
      Stager<Weights>(own, ahead, staged, 0).finish();
      for (int half = 0; kPacked && half < kPanelHalves; ++half)
        halves[half] = reinterpret_cast<const TileData*>(own.rows[half * kTileRows]);
    }
    workspace.current ^= 1;
    workspace.ready_task = index + 1;

    const int steps = min(schedule_.slice_steps, steps_ - first_step_), tiles = task.end_tile - task.first_tile;
    context_.count_work(index, kPanelRowCount, tiles * kLanes);
    const int pace = divide_up(kPanelRowCount, divide_up(tiles, 2) * kTermCount);
    Stager<Weights> stager(next, ahead, workspace.staged[workspace.current], pace);
    Epilogue epilogue(*task.gemm, task.panel, task.first_tile, task.end_tile);
    const bool last = first_step_ + steps == steps_;
    const ptrdiff_t first_sums = task.share->first_sums + ptrdiff_t(task.panel) * task.share->tiles;
    acquire_tiles<sizeof(Bits)>();
    for (int tile = task.first_tile; tile < task.end_tile; tile += 2) {
      const TileBlock block{{halves[0], halves[1]},
                            tokens_.at(task.share->first_tile + tile, first_step_),
                            tokens_.stride,
                            steps,
                            first_step_ ? slice_sums_ + first_sums + tile : nullptr,
                            last ? workspace.sums[tile / 2 % 2] : slice_sums_ + first_sums + tile};
      with_count<2>(min(2, task.end_tile - tile), [&](auto pair) { multiply<pair>(block, stager, epilogue); });
      epilogue.finish();
      if (last) epilogue.start(block.sums, tile);
    }
    release_tiles();
    stager.finish();
    epilogue.finish();
  }

  // Tiles 0 to 3 are the sums [half][tile of tokens], 4 and 5 the halves, and 6 and 7 the tokens.
  // Neither operand fits the L1 cache, and loading them past it is a fifth faster than through it.
  template <int kTiles>
  [[gnu::noinline]] static void multiply(const TileBlock& block, Stager<Weights>& shared_stager, Epilogue& epilogue) {
    const auto each_sum = [](const auto& body) __attribute__((always_inline)) {
      for_constants<2 * kTiles>([&]<int kIndex>() { body.template operator()<kIndex / kTiles, kIndex % kTiles>(); });
    };
    each_sum([&]<int kHalf, int kTile>() {
      if (!block.earlier) return zero_tile<2 * kHalf + kTile>();
      stream_tile<2 * kHalf + kTile>(block.earlier[kTile].rows + kHalf * kTileRows, sizeof(Vec));
    });
    Stager<Weights> stager = shared_stager;  // in registers
    const TileData *first = block.halves[0], *second = block.halves[1], *tokens = block.tokens;
    const ptrdiff_t token_stride = block.token_stride;
    constexpr int kWeightStep = kPacked ? 1 : kPanelHalves * Weights::kParts;
    const int interval = max(1, block.steps / Epilogue::kBlockPieces);
    for (int left = block.steps, countdown = interval; left > 0; --left) {
      for_constants<kTermCount>([&]<int kIndex>() __attribute__((always_inline)) {
        constexpr Term kTerm = kTerms[kIndex], kBefore = kIndex ? kTerms[max(0, kIndex - 1)] : Term{-1, -1};
        constexpr bool kNewWeights = kTerm.weights != kBefore.weights, kNewTokens = kTerm.tokens != kBefore.tokens;
        if constexpr (kNewWeights) stream_tile<4>(first + kTerm.weights, sizeof(Bits));
        if constexpr (kNewTokens) stream_tile<6>(tokens + kTerm.tokens, sizeof(Bits));
        multiply_bf16_tiles<0, 4, 6>();
        if constexpr (kTiles == 2) {
          if constexpr (kNewTokens) stream_tile<7>(tokens + token_stride + kTerm.tokens, sizeof(Bits));
          multiply_bf16_tiles<1, 4, 7>();
        }
        if constexpr (kNewWeights) stream_tile<5>(second + kTerm.weights, sizeof(Bits));
        multiply_bf16_tiles<2, 5, 6>();
        if constexpr (kTiles == 2) multiply_bf16_tiles<3, 5, 7>();
        stager.advance();
      });
      first += kWeightStep, second += kWeightStep, tokens += kTokenParts;
      if (--countdown == 0) epilogue.advance(), countdown = interval;
    }
    shared_stager = stager;
    each_sum([&]<int kHalf, int kTile>() {
      store_tile<2 * kHalf + kTile>(block.sums[kTile].rows + kHalf * kTileRows, sizeof(Vec));
    });
  }

  const Input& input_;
  const Context& context_;
  ThreadPool& pool_;
  const int depth_, steps_;
  TileSchedule schedule_;
  int first_step_ = 0;  // of the slice that is being multiplied
  TileWorkspace* workspaces_;
  TokenTiles tokens_;
  TileSums* slice_sums_;  // [products][panels][tiles of tokens]
};

// Calls body.operator()<the one-part weights of a format>().
template <class Body>
void with_rounded(Format format, const Body& body) {
  if (format == Format::q8_0) return body.template operator()<DequantizedWeights>();
  with_element(format, [&]<class Element>(Element) { body.template operator()<RoundedWeights<Element>>(); });
}

}  // namespace

void tile_gemm(const Input& input, GemmGroup group, const Context& context) {
  const auto run = [&]<class Weights, const auto& kTerms = kOneTerm>() {
    TileGemm<Weights, kTerms>(input, group, context).run();
  };
  const Format format = group.items[0].weight.format;
  if (format == Format::bf16_tiles) return run.operator()<PackedWeights>();
  if (context.arithmetic == Arithmetic::bf16) return with_rounded(format, run);
  if (format == Format::bf16) return run.operator()<RoundedWeights<BF16>, kBf16Terms>();
  if (format == Format::f16) return run.operator()<SplitWeights<F16>, kF16Terms>();
  run.operator()<SplitWeights<F32>, kF32Terms>();
}

void pack_weights(const Weight& weight, int rows, int depth, ThreadPool& pool, char* target) {
  const int steps = divide_up(depth, kTileDepth);
  with_rounded(weight.format, [&]<class Weights>() {
    pool.for_each(divide_up(rows, kTileRows), [&](int group, int) {
      TileData* const tiles = reinterpret_cast<TileData*>(target) + ptrdiff_t(group) * steps;
      for (int i = 0; i < kTileRows; ++i) {
        const char* const row = row_of(weight, min(group * kTileRows + i, rows - 1));
        for (int step = 0; step < depth / kTileDepth; ++step)
          Weights::stage(row + step * Weights::kStepBytes, tiles[step].rows + i);
        if (depth % kTileDepth) stage_tail<Weights>(row, depth, tiles[steps - 1].rows + i);
      }
    });
  });
}

double multiply_tiles(int rounds) {
  constexpr int kSums = 4;
  rounds /= 4 * kSums;  // so that they take about as long as the vector units' rounds
  TileData values;
  for (Bits& row : values.rows) row = Bits{} + 0x3c81bc7f;
  acquire_tiles<sizeof(Bits)>();
  load_tile<4>(values.rows, sizeof(Bits));
  load_tile<6>(values.rows, sizeof(Bits));
  for (int round = 0; round < rounds; ++round)
    for_constants<kSums>([]<int kTile>() { multiply_bf16_tiles<kTile, 4, 6>(); });
  release_tiles();
  return 2.0 * kTileRows * kLanes * kTileDepth * kSums * rounds;
}

}  // namespace adjudge::ISA
