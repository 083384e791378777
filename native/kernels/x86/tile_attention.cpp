// An encoder's attention in bf16 on AMX. Queries sit in the lanes, and the softmax runs in float32.
//
// Scores are keys times queries, and the result is transposed values times shares. So a tile of scores becomes the
// second operand of the next product without moving between lanes.
//
// Keys and queries are two bf16 parts each, with three products. The exponential magnifies their rounding, and with one
// part it moved `large`'s probabilities as much as all the GEMMs together.
#include "kernels/attention.h"
#include "kernels/functions.h"
#include "kernels/x86/token_tiles.h"

namespace adjudge::ISA {
namespace {

// Keys go in groups of one step of depth, counted from the sequence's start. The softmax moves in spans of groups.
// Two spans' scores and shares (36 KiB) stay in the L1 cache.
constexpr int kGroupKeys = kTileDepth, kSpanGroups = 3, kGroupScores = kGroupKeys * kPanelRows;
constexpr ptrdiff_t kScoreStride = kPanelRows * sizeof(float);
// Shares are relative to a score that may lag the largest by so many powers of two, so that it seldom moves.
constexpr float kSlack = 8;

// 2^x within 1e-4 of it, which is far below bf16's rounding. It stops at 2^-64, short of the slow subnormals.
INLINE Vec rough_exp2(Vec x) {
  x = at_least(x, splat(-64));
#ifdef EMULATE_AVX512
  Vec whole, power;
  for (int lane = 0; lane < kLanes; ++lane) power[lane] = __builtin_exp2f(whole[lane] = __builtin_floorf(x[lane]));
  const Vec fraction = x - whole;
#else
  const Vec fraction = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#endif
  const Vec y = polynomial(fraction, 0.0780245227f, 0.226067155f, 0.695833540f, 0.999925219f);
#ifdef EMULATE_AVX512
  return y * power;
#else
  return _mm512_maskz_scalef_ps(0xffff, y, x);
#endif
}

// Adds two tiles of `left` times two of `right` to the sums. A null side is the one that is loaded already.
INLINE void multiply(const TileData* left, const TileData* right) {
  if (left) stream_tile<4>(left, sizeof(Bits));
  if (right) load_tile<6>(right, sizeof(Bits));
  multiply_bf16_tiles<0, 4, 6>();
  if (right) load_tile<7>(right + 1, sizeof(Bits));
  multiply_bf16_tiles<1, 4, 7>();
  if (left) stream_tile<5>(left + 1, sizeof(Bits));
  multiply_bf16_tiles<2, 5, 6>();
  multiply_bf16_tiles<3, 5, 7>();
}

// sums [32 rows][kPanelRows] = or += what step(i) multiplies, for each i below `steps`.
template <class Step>
INLINE void sum_steps(int steps, float* sums, bool add, const Step& step) {
  const auto place = [&](int tile) { return sums + tile / 2 * kTileRows * kPanelRows + tile % 2 * kLanes; };
  for_constants<4>([&]<int kSums>() { add ? load_tile<kSums>(place(kSums), kScoreStride) : zero_tile<kSums>(); });
  for (int i = 0; i < steps; ++i) step(i);
  for_constants<4>([&]<int kSums>() { store_tile<kSums>(place(kSums), kScoreStride); });
}

// Some groups of keys, against one panel of queries.
struct KeySpan {
  int start, groups;
  alignas(kCacheLine) float scores[kSpanGroups * kGroupScores];
  TileData shares[kSpanGroups][2];
};

class TileHead {
 public:
  static size_t floats(const Op& op, int tokens) {
    const size_t width = AttentionTask::padded_size(op);
    return (3 * kPanelRows + round_up(tokens, kGroupKeys) * 3 / 2) * width;
  }

  static void run(const AttentionTask& task, float* memory) {
    const TileHead head(task, memory);
    acquire_tiles<sizeof(Bits)>();
    for (int row = task.first_row; row < task.end_row; row += kPanelRows) {
      head.attend(row, min(kPanelRows, task.end_row - row));
    }
    release_tiles();
  }

 private:
  TileHead(const AttentionTask& task, float* memory)
      : task_(task),
        size_(task.op.head_size),
        steps_(divide_up(size_, kTileDepth)),
        width_(steps_ * kTileDepth),
        features_(reinterpret_cast<Vec*>(memory)),
        mixed_(memory + kPanelRows * width_),
        queries_(reinterpret_cast<TileData*>(mixed_ + kPanelRows * width_)),
        groups_(queries_ + 4 * steps_) {
    const KeyRange range(task, task.first_row, task.end_row);
    first_group_ = group_of(range.first);
    for (int group = first_group_; group <= group_of(range.end - 1); ++group) pack_group(group);
  }

  INLINE int group_of(int token) const { return (token - task_.first_token) / kGroupKeys; }
  INLINE int first_key(int group) const { return task_.first_token + group * kGroupKeys; }

  // A group is its keys, as `pack` writes them, and then its values as [steps][2 tiles of components].
  INLINE TileData* keys(int group) const { return groups_ + ptrdiff_t(group - first_group_) * 6 * steps_; }
  INLINE TileData* values(int group) const { return keys(group) + 4 * steps_; }

  // `features_` gets up to 32 rows, as [2 tiles][width]. What is missing becomes zero.
  void read(const Matrix& matrix, int row, int rows) const {
    for (int tile = 0; tile < 2; ++tile, row += kLanes, rows -= kLanes) {
      Vec* const features = features_ + tile * width_;
      if (rows > 0) task_.read_lanes(matrix, row, min(kLanes, rows), features);
      for (int k = rows > 0 ? size_ : 0; k < width_; ++k) features[k] = Vec{};
    }
  }

  // Writes `features_` as [steps][2 parts][2 tiles of tokens].
  INLINE void pack(TileData* tiles, float scale = 1) const {
    for (int i = 0; i < 2 * steps_; ++i) {
      const Vec* const features = features_ + i % 2 * width_ + i / 2 * kTileDepth;
      TileData* const high = tiles + i / 2 * 4 + i % 2;
      for (int row = 0; row < kTileRows; ++row) {
        Vec even = features[2 * row] * scale, odd = features[2 * row + 1] * scale;
        high[0].rows[row] = take_pairs(even, odd);
        high[2].rows[row] = take_pairs(even, odd);
      }
    }
  }

  void pack_group(int group) const {
    const int first = first_key(group), count = task_.end_token - first;
    read(task_.context.y, first, count);
    pack(keys(group));
    for (int tile = 0; tile < 4 * steps_; ++tile) transpose_tile(keys(group)[tile]);
    read(task_.context.z, first, count);
    Bits* const rows = reinterpret_cast<Bits*>(values(group));
    for (int k = 0; k < width_; ++k) rows[k] = to_bf16(features_[k], features_[width_ + k]);
  }

  static void transpose_tile(TileData& tile) {
    Vec block[kLanes];
    UNROLL for (int i = 0; i < kLanes; ++i) block[i] = Vec(tile.rows[i]);
    transpose(block);
    UNROLL for (int i = 0; i < kLanes; ++i) tile.rows[i] = Bits(block[i]);
  }

  // While the vector units soften one span, the tiles score the next and mix the values of the last.
  void attend(int row, int rows) const {
    const QueryMask mask(task_, row, rows);
    read(task_.context.x, row, rows);
    pack(queries_, kLog2E / __builtin_sqrtf(size_));  // scores are powers of two
    const int first = group_of(mask.keys.first), end = group_of(mask.keys.end - 1) + 1;
    const auto score = [&](KeySpan& span, int start, int g) {
      sum_steps(steps_, span.scores + g * kGroupScores, false, [&](int step) __attribute__((always_inline)) {
        const TileData *const key = keys(start + g) + 4 * step, *const query = queries_ + 4 * step;
        multiply(key + 2, query);
        multiply(key, nullptr);
        multiply(nullptr, query + 2);
      });
    };
    const auto mix = [&](const KeySpan& span, int step) {
      sum_steps(span.groups, mixed_ + step * kGroupScores, span.start != first,
                [&](int g)
                    __attribute__((always_inline)) { multiply(values(span.start + g) + 2 * step, span.shares[g]); });
    };
    KeySpan spans[2];
    Vec base[2] = {splat(-0x1p127f), splat(-0x1p127f)}, total[2] = {};  // finite, so that a hidden span gives no NaN
    for (int g = 0; g < min(kSpanGroups, end - first); ++g) score(spans[0], first, g);
    int turn = 0;
    for (int start = first; start < end; start += kSpanGroups, turn ^= 1) {
      KeySpan &span = spans[turn], &other = spans[turn ^ 1];
      span.start = start;
      span.groups = min(kSpanGroups, end - start);
      hide_unseen(span, mask);
      Vec decay[2];
      int mixed_steps = start == first ? steps_ : 0;
      for (int v = 0; v < 2; ++v) {
        decay[v] = raise_base(span, v, base[v]);
        total[v] *= decay[v];
        for (int g = 0; g < span.groups; ++g) {
          if (v == 0 && start + kSpanGroups + g < end) score(other, start + kSpanGroups, g);
          if (v == 1 && mixed_steps < steps_) mix(other, mixed_steps++);
          total[v] += soften(span.scores + g * kGroupScores + v * kLanes, base[v], span.shares[g][v]);
        }
      }
      while (mixed_steps < steps_) mix(other, mixed_steps++);
      for (int v = 0; v < 2 && start != first; ++v) {
        if (sum(decay[v] - 1.0f) == 0) continue;
        for (float* at = mixed_ + v * kLanes; at < mixed_ + width_ * kPanelRows; at += kPanelRows)
          store(at, load(at) * decay[v]);
      }
    }
    for (int step = 0; step < steps_; ++step) mix(spans[turn ^ 1], step);
    for (int v = 0; v * kLanes < rows; ++v) {
      const Vec inverse = 1.0f / total[v];
      for (int k = 0; k < size_; ++k) features_[k] = load(mixed_ + k * kPanelRows + v * kLanes) * inverse;
      task_.write_lanes(features_, row + v * kLanes, min(kLanes, rows - v * kLanes));
    }
  }

  INLINE void hide_unseen(KeySpan& span, const QueryMask& mask) const {
    const int count = min(span.groups * kGroupKeys, task_.end_token - first_key(span.start));
    if (QueryMask::is_needed(task_.op)) mask.apply(first_key(span.start), count, span.scores);
    for (int i = count * kPanelRows; i < span.groups * kGroupScores; i += kLanes)
      store(span.scores + i, splat(-kInfinity));
  }

  // Moves the base of one vector of queries where the span has a score far above it. Returns the factor for the past.
  INLINE static Vec raise_base(const KeySpan& span, int v, Vec& base) {
    Vec tops[4] = {base, base, base, base};
    for (int j = 0; j < span.groups * kGroupKeys; j += 4) {
      UNROLL for (int i = 0; i < 4; ++i) tops[i] =
          at_least(load(span.scores + (j + i) * kPanelRows + v * kLanes), tops[i]);
    }
    const Vec top = at_least(at_least(tops[0], tops[1]), at_least(tops[2], tops[3])), before = base;
    base = top > before + kSlack ? top : before;
    return exp2_negative(before - base);
  }

  // Turns a group's scores into shares, and returns their sum. They are cut to bf16 and not rounded: the sum is that
  // of what is left, so the bias cancels.
  INLINE static Vec soften(const float* scores, Vec base, TileData& shares) {
    Vec sums[2] = {};
    _Pragma("GCC unroll 4") for (int j = 0; j < kTileRows; ++j) {
      const Bits low = Bits(rough_exp2(load(scores + 2 * j * kPanelRows) - base)) & 0xffff0000;
      const Bits high = Bits(rough_exp2(load(scores + (2 * j + 1) * kPanelRows) - base)) & 0xffff0000;
      shares.rows[j] = low >> 16 | high;
      sums[0] += Vec(low);
      sums[1] += Vec(high);
    }
    return sums[0] + sums[1];
  }

  const AttentionTask& task_;
  const int size_, steps_, width_;
  Vec* const features_;  // tokens in the lanes, on their way in or out
  float* const mixed_;   // [width][kPanelRows]: the weighted sum of values so far
  TileData *const queries_, *const groups_;
  int first_group_;
};

}  // namespace

const AttentionKernel kTileAttention{TileHead::floats, TileHead::run};

}  // namespace adjudge::ISA
