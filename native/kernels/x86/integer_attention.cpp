// An encoder's attention in 16-bit integers, on AVX-512 VNNI, for long sequences in which every query meets every key.
//
// An instruction adds two products to each lane, as in bf16, but the rounding is tens of times finer. The softmax runs
// in float32, with queries in the lanes. A word holds two levels: components k and k + kLanes of a query or a key, or
// one component or share of two neighbouring keys.
#include "kernels/attention.h"
#include "kernels/bytes.h"
#include "kernels/functions.h"
#include "kernels/query_panel.h"

namespace adjudge::ISA {
namespace {

constexpr int kKeyTile = 48, kBlockPanels = kBlockQueries / kPanelRows;
// Queries and keys are scaled to this length, so their product fits 32 bits. A tile's shares times its values do too.
constexpr float kLength = 32000, kLargestShare = 8192, kLargestValue = 4096;
static_assert(kKeyTile * kLargestShare * kLargestValue < 0x1p31f);

// Each is rounded to an integer, of which the sum with kFloatBase has the low bits.
INLINE Bits to_words(Vec low, Vec high, Vec factor) {
  return (Bits(fma(low, factor, splat(kFloatBase))) & 0xffff) | Bits(fma(high, factor, splat(kFloatBase))) << 16;
}

// What is too small to square becomes zero. A NaN stays in the scale, and so reaches the result.
INLINE Vec inverse_of(Vec scale) { return scale > 0x1p-60f ? 1.0f / scale : Vec{}; }

// Each lane of `sum`, which holds an integer, adds the products of its two pairs of levels.
INLINE Vec plus_pairs(Vec sum, Bits a, Bits b) {
#ifdef EMULATE_AVX512
  return Vec(Bits(sum) + Bits((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16)));
#else
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#endif
}

// Adds two vectors of words, times words[i * stride] for output i.
template <int kRows>
INLINE void add_words(Tile<kRows, 2>& tile, const Bits* lanes, const uint32_t* words, ptrdiff_t stride) {
  const Bits first = lanes[0], second = lanes[1];
  UNROLL for (int i = 0; i < kRows; ++i) {
    const Bits word = Bits{} + words[i * stride];
    tile.sums[i][0] = plus_pairs(tile.sums[i][0], word, first);
    tile.sums[i][1] = plus_pairs(tile.sums[i][1], word, second);
  }
}

// Up to kKeyTile keys and their values, counted from the sequence's start.
struct KeyTile {
  static int floats(int width) { return (kKeyTile + 1) * width + kKeyTile; }

  KeyTile(float* memory, int width)
      : keys(reinterpret_cast<uint32_t*>(memory)),
        values(keys + kKeyTile * width / 2),
        value_scales(memory + kKeyTile * width),
        key_scales(value_scales + width) {}

  uint32_t *keys, *values;           // [keys][width / 2] and [keys / 2][width]
  float *value_scales, *key_scales;  // one for each component, and one for each key
};

// kPanelRows queries of one head.
struct Queries {
  Bits* words;   // [width / 2][2]
  float* mixed;  // [head_size][kPanelRows]: the weighted sum of values so far
  int row, rows;
  QueryMask mask;
  Vec scale[2], largest[2], total[2];  // the last two as in float32 attention
};

class IntegerHead {
 public:
  static size_t floats(const Op& op, int tokens) {
    const int width = AttentionTask::padded_size(op);
    return (kKeyTile + 2 * kBlockQueries) * width + size_t(divide_up(tokens, kKeyTile)) * KeyTile::floats(width);
  }

  static void run(const AttentionTask& task, float* memory) {
    const IntegerHead head(task, memory);
    for (int key = task.first_token; key < task.end_token; key += kKeyTile) {
      head.round_keys(key);
      head.round_values(key);
    }
    for (int row = task.first_row; row < task.end_row; row += kBlockQueries) {
      head.attend(row, min(row + kBlockQueries, task.end_row));
    }
  }

 private:
  IntegerHead(const AttentionTask& task, float* memory)
      : task_(task),
        size_(task.op.head_size),
        width_(AttentionTask::padded_size(task.op)),
        rows_(memory),
        panels_(rows_ + kKeyTile * width_),
        tiles_(panels_ + 2 * kBlockQueries * width_) {}

  INLINE int keys_from(int key) const { return min(kKeyTile, task_.end_token - key); }
  INLINE KeyTile tile_at(int key) const {
    return {tiles_ + ptrdiff_t(key - task_.first_token) / kKeyTile * KeyTile::floats(width_), width_};
  }

  // `rows_` gets a tile's keys or values, and zeros around them.
  void read_tile(const Matrix& matrix, int key) const {
    std::memset(rows_, 0, kKeyTile * width_ * sizeof(float));
    for (int j = 0; j < keys_from(key); j += kLanes) {
      task_.read_rows(matrix, key + j, min(kLanes, keys_from(key) - j), rows_ + j * width_);
    }
  }

  void round_keys(int key) const {
    read_tile(task_.context.y, key);
    const KeyTile tile = tile_at(key);
    for (int j = 0; j < keys_from(key); ++j) {
      const float* const row = rows_ + j * width_;
      Vec squares{};
      for (int k = 0; k < width_; k += kLanes) squares = fma(load(row + k), load(row + k), squares);
      tile.key_scales[j] = __builtin_sqrtf(sum(squares)) / kLength;
      const Vec inverse = inverse_of(splat(tile.key_scales[j]));
      for (int k = 0; k < width_; k += 2 * kLanes) {
        const Bits words = to_words(load(row + k), load(row + k + kLanes), inverse);
        std::memcpy(tile.keys + (j * width_ + k) / 2, &words, sizeof words);
      }
    }
  }

  void round_values(int key) const {
    read_tile(task_.context.z, key);
    const KeyTile tile = tile_at(key);
    for (int k = 0; k < width_; k += kLanes) {
      const auto value = [&](int j) { return load(rows_ + j * width_ + k); };
      Ints largest{};  // the bits of magnitudes rank as integers, with NaN on top
      for (int j = 0; j < kKeyTile; ++j) largest = Ints(abs(value(j))) > largest ? Ints(abs(value(j))) : largest;
      const Vec scale = Vec(largest) / kLargestValue, inverse = inverse_of(scale);
      store(tile.value_scales + k, scale / kLargestShare);
      for (int j = 0; j < kKeyTile; j += 2) {
        const Bits words = to_words(value(j), value(j + 1), inverse);
        std::memcpy(tile.values + j / 2 * width_ + k, &words, sizeof words);
      }
    }
  }

  void attend(int first_row, int end_row) const {
    Queries panels[kBlockPanels];
    const int count = divide_up(end_row - first_row, kPanelRows);
    for (int p = 0; p < count; ++p) {
      const int row = first_row + p * kPanelRows;
      open(panels[p], row, min(kPanelRows, end_row - row), panels_ + 2 * p * kPanelRows * width_);
    }
    for (int key = task_.first_token; key < task_.end_token; key += kKeyTile) {
      for (int p = 0; p < count; ++p) absorb(panels[p], key);
    }
    for (int p = 0; p < count; ++p) {
      write_panel(task_, panels[p].mixed, panels[p].total, panels[p].row, panels[p].rows,
                  reinterpret_cast<Vec*>(rows_));
    }
  }

  void open(Queries& panel, int row, int rows, float* memory) const {
    panel.words = reinterpret_cast<Bits*>(memory);
    panel.mixed = memory + kPanelRows * width_;
    panel.row = row;
    panel.rows = rows;
    if (task_.op.grouped) panel.mask = QueryMask(task_, row, rows);
    std::memset(panel.mixed, 0, kPanelRows * width_ * sizeof(float));
    Vec* const features = reinterpret_cast<Vec*>(rows_);
    for (int v = 0; v < 2; ++v) {
      if (v * kLanes < rows)
        task_.read_lanes(task_.context.x, row + v * kLanes, min(kLanes, rows - v * kLanes), features);
      for (int k = size_; k < width_; ++k) features[k] = Vec{};
      Vec scale{};
      for (int k = 0; k < size_; ++k) scale = fma(features[k], features[k], scale);
      for (int lane = 0; lane < kLanes; ++lane) scale[lane] = __builtin_sqrtf(scale[lane]) / kLength;
      const Vec inverse = inverse_of(scale);
      for (int word = 0; word < width_ / 2; ++word) {
        const int k = word / kLanes * 2 * kLanes + word % kLanes;
        panel.words[2 * word + v] = to_words(features[k], features[k + kLanes], inverse);
      }
      panel.scale[v] = scale * (kLog2E / __builtin_sqrtf(size_));
      panel.largest[v] = splat(-0x1p127f);
      panel.total[v] = Vec{};
    }
  }

  void absorb(Queries& panel, int key) const {
    alignas(kCacheLine) float scores[kKeyTile * kPanelRows];
    const KeyTile tile = tile_at(key);
    const int keys = keys_from(key), pairs = divide_up(keys, 2), width = width_;
    for_tiles(keys, [&](int j, auto sums) __attribute__((always_inline)) {
      for (int k = 0; k < width / 2; ++k)
        add_words(sums, panel.words + 2 * k, tile.keys + j * width / 2 + k, width / 2);
      sums.merge_into(scores + j * kPanelRows, [&](float* place, Vec sum, int v) {
        return to_float(Bits(sum)) * (panel.scale[v] * tile.key_scales[(place - scores) / kPanelRows]);
      });
    });
    if (task_.op.grouped) panel.mask.apply(key, keys, scores);

    // Shares are relative to the tile's own largest, or those far below an earlier one would round to nothing.
    Bits shares[kKeyTile / 2][2];
    Vec decay[2], weight[2];
    for (int v = 0; v < 2; ++v) {
      const auto score = [&](int j) { return load(scores + j * kPanelRows + v * kLanes); };
      Vec own_largest = splat(-0x1p127f), total{};
      for (int j = 0; j < keys; ++j) own_largest = at_least(score(j), own_largest);
      for (int j = 0; j < keys; j += 2) {
        const Vec first = exp2_negative(score(j) - own_largest);
        const Vec second = j + 1 < keys ? exp2_negative(score(j + 1) - own_largest) : Vec{};
        shares[j / 2][v] = to_words(first, second, splat(kLargestShare));
        total += first + second;
      }
      const Vec largest = at_least(own_largest, panel.largest[v]);
      decay[v] = exp2_negative(panel.largest[v] - largest);
      weight[v] = exp2_negative(own_largest - largest);
      panel.largest[v] = largest;
      panel.total[v] = fma(panel.total[v], decay[v], total * weight[v]);
    }

    for_tiles(size_, [&](int k, auto sums) __attribute__((always_inline)) {
      for (int j = 0; j < pairs; ++j) add_words(sums, shares[j], tile.values + j * width + k, 1);
      sums.merge_into(panel.mixed + k * kPanelRows, [&](float* earlier, Vec sum, int v) {
        const Vec own = to_float(Bits(sum)) * tile.value_scales[(earlier - panel.mixed) / kPanelRows];
        return fma(load(earlier), decay[v], own * weight[v]);
      });
    });
  }

  const AttentionTask& task_;
  const int size_, width_;
  float* const rows_;  // [kKeyTile][width], or kLanes queries on their way in or out
  float *const panels_, *const tiles_;
};

}  // namespace

const AttentionKernel kIntegerAttention{IntegerHead::floats, IntegerHead::run};

}  // namespace adjudge::ISA
