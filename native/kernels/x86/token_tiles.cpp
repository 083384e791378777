#include "kernels/x86/token_tiles.h"

#include "kernels/x86/tile_ops.h"

namespace adjudge::ISA {
namespace {

// One step of depth, from feature(token, half): the first or the second vector of a token's 32 features.
template <class Feature>
INLINE void pack_step(const Feature& feature, int parts, TileData* tiles) {
  Vec block[kLanes];
  if (parts == 1) {  // rounding first halves what is transposed
    UNROLL for (int t = 0; t < kLanes; ++t) block[t] = Vec(to_bf16(feature(t, 0), feature(t, 1)));
    transpose(block);
    UNROLL for (int row = 0; row < kTileRows; ++row) tiles->rows[row] = Bits(block[row]);
    return;
  }
  for (int half = 0; half < 2; ++half) {
    UNROLL for (int t = 0; t < kLanes; ++t) block[t] = feature(t, half);
    transpose(block);
    UNROLL for (int i = 0; i < kLanes; i += 2)
        write_pairs(block[i], block[i + 1], parts, tiles, (half * kLanes + i) / 2);
  }
}

const Ints kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// Writes the lanes [first, end) to the same places of `target`. Another thread may be writing the others.
INLINE void store_lanes(uint32_t* target, Bits values, int first, int end) {
#ifdef EMULATE_AVX512
  for (int lane = first; lane < end; ++lane) target[lane] = values[lane];
#else
  _mm512_mask_store_epi32(target, (1 << end) - (1 << first), __m512i(values));
#endif
}

}  // namespace

void pack_tokens(const float* const* rows, int count, int width, int parts, TileData* tiles) {
  constexpr int kAhead = 4 * kTileDepth;  // floats; far enough for a line that another core holds
  int k = 0;
  for (; count == kLanes && k + kTileDepth <= width; k += kTileDepth, tiles += parts) {
    const auto feature = [&](int t, int half) __attribute__((always_inline)) {
      prefetch(rows[t] + k + half * kLanes + kAhead);
      return load(rows[t] + k + half * kLanes);
    };
    pack_step(feature, parts, tiles);
  }
  for (; k < width; k += kTileDepth, tiles += parts) {
    float padded[kLanes][kTileDepth] = {};
    for (int t = 0; t < count; ++t) std::memcpy(padded[t], rows[t] + k, min(kTileDepth, width - k) * sizeof(float));
    pack_step([&](int t, int half) { return load(padded[t] + half * kLanes); }, parts, tiles);
  }
}

void read_vectors(const Matrix& matrix, int row, int rows, int column, int width, Vec* features) {
  const Vec *const first = vectors_of(matrix, row / kLanes) + column, *const last =
                                                                          vectors_of(matrix,
                                                                                     (row + rows - 1) / kLanes) +
                                                                          column;
  const Ints sources = kLaneNumbers + row % kLanes, present = kLaneNumbers < rows;
  for (int k = 0; k < width; ++k) {
    prefetch(last + matrix.stride + k);
    features[k] = Vec(Ints(_mm512_permutex2var_ps(first[k], __m512i(sources), last[k])) & present);
  }
}

void write_tiles(const Vec* features, int width, const Matrix& matrix, int row, int rows, int column) {
  const TokenTiles target = TokenTiles::of(matrix);
  const int first = row % kLanes, end = first + rows;
  const __m512i sources = __m512i(kLaneNumbers - first);  // only the low bits count, so this turns the lanes
  for (int k = 0; k < width; k += kTileDepth) {
    TileData tiles[kMostParts];
    write_features([&](int i) { return features[k + i]; }, kTileDepth, target.parts, tiles);
    TileData* const own = target.at(row / kLanes, (column + k) / kTileDepth);
    for (int part = 0; part < target.parts; ++part) {
      for (int i = 0; i < kTileRows; ++i) {
        const Bits turned = Bits(_mm512_maskz_permutexvar_epi32(0xffff, sources, __m512i(tiles[part].rows[i])));
        const auto lanes = [&](TileData& tile) { return reinterpret_cast<uint32_t*>(tile.rows + i); };
        store_lanes(lanes(own[part]), turned, first, min(end, kLanes));
        if (end > kLanes) store_lanes(lanes(own[target.stride + part]), turned, 0, end - kLanes);
      }
    }
  }
}

}  // namespace adjudge::ISA
