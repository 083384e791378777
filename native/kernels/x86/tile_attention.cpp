// An encoder's attention in bf16 on AMX. Queries sit in the lanes, and the softmax runs in float32.
//
// Scores are keys times queries, and the result is transposed values times shares. So a tile of scores becomes the
// second operand of the next product without moving between lanes.
#include "kernels/attention.h"
#include "kernels/functions.h"
#include "kernels/x86/token_tiles.h"

namespace adjudge::ISA {
namespace {

// Keys go in groups of one step of depth, counted from the sequence's start. The softmax moves in spans of groups,
// whose scores and shares (24 KiB) stay in the L1 cache.
constexpr int kGroupKeys = kTileDepth, kSpanGroups = 4, kSpanKeys = kSpanGroups * kGroupKeys;
constexpr ptrdiff_t kScoreStride = kPanelRows * sizeof(float);

// 2^x for x <= 0, within 1e-4 of it, which is far below bf16's rounding. Below 2^-64 it is 0.
INLINE Vec rough_exp2(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;
  const Vec shifted = x + kRounder, fraction = x - (shifted - kRounder);
  const Vec y = polynomial(fraction, 0.0551716685f, 0.242611125f, 0.693260968f, 0.999928057f);
  return x < -64.0f ? Vec{} : y * Vec(Bits(shifted) << 23);
}

// sums [32 rows][kPanelRows] = the sum over steps of two tiles of `left` times two of `right`. Strides count tiles.
INLINE void multiply(const TileData* left, ptrdiff_t left_stride, const TileData* right, int steps, float* sums) {
  for_constants<4>([]<int kSums>() { zero_tile<kSums>(); });
  for (int step = 0; step < steps; ++step, left += left_stride, right += 2) {
    stream_tile<4>(left, sizeof(Bits));
    load_tile<6>(right, sizeof(Bits));
    multiply_bf16_tiles<0, 4, 6>();
    load_tile<7>(right + 1, sizeof(Bits));
    multiply_bf16_tiles<1, 4, 7>();
    stream_tile<5>(left + 1, sizeof(Bits));
    multiply_bf16_tiles<2, 5, 6>();
    multiply_bf16_tiles<3, 5, 7>();
  }
  for_constants<4>([&]<int kSums>() {
    store_tile<kSums>(sums + kSums / 2 * kTileRows * kPanelRows + kSums % 2 * kLanes, kScoreStride);
  });
}

class Head {
 public:
  static size_t floats(const Op& op, int tokens) {
    const size_t width = AttentionTask::padded_size(op);
    return (kPanelRows + kPanelRows / 2 + 2 * kPanelRows + round_up(tokens, kGroupKeys)) * width;
  }

  static void run(const AttentionTask& task, float* memory) {
    const Head head(task, memory);
    acquire_tiles<sizeof(Bits)>();
    for (int row = task.first_row; row < task.end_row; row += kPanelRows) {
      head.attend(row, min(kPanelRows, task.end_row - row));
    }
    release_tiles();
  }

 private:
  Head(const AttentionTask& task, float* memory)
      : task_(task),
        size_(task.op.head_size),
        steps_(divide_up(size_, kTileDepth)),
        width_(steps_ * kTileDepth),
        features_(reinterpret_cast<Vec*>(memory)),
        mixed_(memory + kPanelRows * width_),
        added_(mixed_ + kPanelRows * width_),
        queries_(reinterpret_cast<TileData*>(added_ + kPanelRows * width_)),
        groups_(queries_ + 2 * steps_) {
    const KeyRange range(task, task.first_row, task.end_row);
    first_group_ = group_of(range.first);
    for (int group = first_group_; group <= group_of(range.end - 1); ++group) pack_group(group);
  }

  INLINE int group_of(int token) const { return (token - task_.first_token) / kGroupKeys; }
  INLINE int first_key(int group) const { return task_.first_token + group * kGroupKeys; }

  // A group is its keys as [steps][2 tiles of keys], and then its values as [steps][2 tiles of components].
  INLINE TileData* keys(int group) const { return groups_ + ptrdiff_t(group - first_group_) * 4 * steps_; }
  INLINE TileData* values(int group) const { return keys(group) + 2 * steps_; }

  // `features_` gets up to 32 rows, as [2 tiles][width]. What is missing becomes zero.
  void read(const Matrix& matrix, int row, int rows) const {
    for (int tile = 0; tile < 2; ++tile, row += kLanes, rows -= kLanes) {
      Vec* const features = features_ + tile * width_;
      if (rows > 0) task_.read_lanes(matrix, row, min(kLanes, rows), features);
      for (int k = rows > 0 ? size_ : 0; k < width_; ++k) features[k] = Vec{};
    }
  }

  // Writes `features_` as [steps][2 tiles of tokens].
  INLINE void pack(TileData* tiles, float scale = 1) const {
    for (int tile = 0; tile < 2 * steps_; ++tile) {
      const Vec* const features = features_ + tile % 2 * width_ + tile / 2 * kTileDepth;
      write_features([&](int k) { return features[k] * scale; }, kTileDepth, 1, tiles + tile);
    }
  }

  void pack_group(int group) const {
    const int first = first_key(group), count = task_.end_token - first;
    read(task_.context.y, first, count);
    pack(keys(group));
    for (int tile = 0; tile < 2 * steps_; ++tile) transpose_tile(keys(group)[tile]);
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

  void attend(int row, int rows) const {
    const QueryMask mask(task_, row, rows);
    read(task_.context.x, row, rows);
    pack(queries_, kLog2E / __builtin_sqrtf(size_));  // scores are powers of two
    alignas(kCacheLine) float scores[kSpanKeys * kPanelRows];
    TileData shares[kSpanGroups][2];
    Vec largest[2] = {splat(-0x1p127f), splat(-0x1p127f)}, total[2] = {}, decay[2];
    const int first = group_of(mask.keys.first), end = group_of(mask.keys.end - 1) + 1;
    for (int start = first, groups; start < end; start += groups) {
      groups = divide_up(end - start, divide_up(end - start, kSpanGroups));
      for (int g = 0; g < groups; ++g)
        multiply(keys(start + g), 2, queries_, steps_, scores + g * kGroupKeys * kPanelRows);
      const int count = min(groups * kGroupKeys, task_.end_token - first_key(start));
      if (QueryMask::is_needed(task_.op)) mask.apply(first_key(start), count, scores);
      for (int i = count * kPanelRows; i < groups * kGroupKeys * kPanelRows; i += kLanes)
        store(scores + i, splat(-kInfinity));
      soften(scores, groups, shares, largest, total, decay);

      float* const target = start == first ? mixed_ : added_;
      for (int step = 0; step < steps_; ++step) {
        multiply(values(start) + 2 * step, 4 * steps_, shares[0], groups, target + step * kTileDepth * kPanelRows);
      }
      for (int i = 0; start != first && i < width_ * kPanelRows; i += kPanelRows) {
        UNROLL for (int v = 0, at = i; v < 2; ++v, at += kLanes)
            store(mixed_ + at, fma(load(mixed_ + at), decay[v], load(added_ + at)));
      }
    }
    for (int v = 0; v * kLanes < rows; ++v) {
      const Vec inverse = 1.0f / total[v];
      for (int k = 0; k < size_; ++k) features_[k] = load(mixed_ + k * kPanelRows + v * kLanes) * inverse;
      task_.write_lanes(features_, row + v * kLanes, min(kLanes, rows - v * kLanes));
    }
  }

  // Turns a span's scores into shares, relative to the largest score so far.
  // The total is that of the rounded shares, so that the weights of the values still sum to one.
  static void soften(const float* scores, int groups, TileData (*shares)[2], Vec* largest, Vec* total, Vec* decay) {
    for (int v = 0; v < 2; ++v) {
      const float* half = scores + v * kLanes;
      Vec tops[4] = {largest[v], largest[v], largest[v], largest[v]};
      for (int j = 0; j < groups * kGroupKeys; j += 4) {
        UNROLL for (int i = 0; i < 4; ++i) tops[i] = at_least(load(half + (j + i) * kPanelRows), tops[i]);
      }
      const Vec top = at_least(at_least(tops[0], tops[1]), at_least(tops[2], tops[3]));
      Vec sums[2] = {};
      for (int g = 0; g < groups; ++g, half += kGroupKeys * kPanelRows) {
        _Pragma("GCC unroll 4") for (int j = 0; j < kTileRows; ++j) {
          const Bits low = Bits(rough_exp2(load(half + 2 * j * kPanelRows) - top)) + 0x8000;
          const Bits high = Bits(rough_exp2(load(half + (2 * j + 1) * kPanelRows) - top)) + 0x8000;
          shares[g][v].rows[j] = low >> 16 | (high & 0xffff0000);
          sums[0] += Vec(low & 0xffff0000);
          sums[1] += Vec(high & 0xffff0000);
        }
      }
      decay[v] = exp2_negative(largest[v] - top);
      largest[v] = top;
      total[v] = fma(total[v], decay[v], sums[0] + sums[1]);
    }
  }

  const AttentionTask& task_;
  const int size_, steps_, width_;
  Vec* const features_;                      // tokens in the lanes, on their way in or out
  float *const mixed_, *const added_;        // [width][kPanelRows]: the weighted sum of values so far, and one span's
  TileData *const queries_, *const groups_;  // the queries are [steps][2 tiles of queries]
  int first_group_;
};

}  // namespace

const AttentionKernel kTileAttention{Head::floats, Head::run};

}  // namespace adjudge::ISA
