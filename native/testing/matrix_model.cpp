#include "testing/matrix_model.h"

#include <immintrin.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace adjudge::model {
namespace {

constexpr int kTiles = 8, kRows = 16, kRowBytes = 64, kHalves = 2;

// Half of a row or of a vector, since this runs on AVX2.
using Words = uint32_t __attribute__((vector_size(32), aligned(1), may_alias));
using Ints = int32_t __attribute__((vector_size(32)));

struct Tile {
  int rows, row_bytes;
  Words data[kRows][kHalves];
};

std::atomic<bool> permitted;
thread_local Tile tiles[kTiles];  // without rows until they are configured

bool is_faulty(const char* name) {
  const char* const faults = std::getenv("ADJUDGE_MODEL_FAULTS");
  return faults && std::strstr(faults, name);
}

void require(bool condition, const char* fault) {
  if (condition) return;
  std::fprintf(stderr, "fault in the model of AMX: %s\n", fault);
  std::abort();
}

Tile& configured(int tile) {
  require(permitted, "the process has not asked for tiles");
  require(tile < kTiles && tiles[tile].rows, "the tile is not configured on this thread");
  require(tiles[tile].row_bytes % 4 == 0, "the tile's rows are not whole words");
  return tiles[tile];
}

struct Operands {
  Operands(int sums, int left, int right) : c(configured(sums)), a(configured(left)), b(configured(right)) {
    require(sums != left && sums != right && left != right, "a tile is two operands");
    require(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows, "the shapes do not fit");
  }

  Words word_of_a(int row, int k) const { return Words{} + a.data[row][k / 8][k % 8]; }

  Tile &c, &a, &b;
};

// These instructions round to the nearest and take subnormals as zero, in and out, whatever MXCSR says.
struct FlushToZero {
  FlushToZero() { _mm_setcsr(0x9fc0); }
  ~FlushToZero() { _mm_setcsr(saved); }
  const unsigned saved = _mm_getcsr();
};

__m256 add_product(__m256 sum, Words a, Words b, int half) {
  const auto widen = [&](Words pairs) { return __m256(half ? pairs & 0xffff0000 : pairs << 16); };
  sum = _mm256_fmadd_ps(widen(a), widen(b), sum);
  asm volatile("" : "+x"(sum));  // so that it stays between the writes to MXCSR
  return sum;
}

uint16_t to_bf16(uint32_t bits) {
  if ((bits & 0x7f800000) == 0) return bits >> 16 & 0x8000;
  if ((bits & 0x7fffffff) > 0x7f800000) return bits >> 16 | 0x40;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace

bool request_tiles() { return permitted = !is_faulty("arch_prctl"); }

void vcvtne2ps2bf16(void* target, const void* high, const void* low) {
  uint32_t values[32];
  uint16_t rounded[32];
  std::memcpy(values, low, kRowBytes);
  std::memcpy(values + 16, high, kRowBytes);
  for (int i = 0; i < 32; ++i) rounded[i] = to_bf16(values[i]);
  std::memcpy(target, rounded, kRowBytes);
}

void vdpbf16ps(void* sums, const void* a, const void* b) {
  static const bool faulty = is_faulty("vdpbf16ps");
  const FlushToZero flush;
  for (int h = 0; h < kHalves; ++h) {
    Words& sum = static_cast<Words*>(sums)[h];
    const Words x = static_cast<const Words*>(a)[h], y = static_cast<const Words*>(b)[h];
    sum = Words(add_product(add_product(__m256(sum), x, y, 1), x, y, faulty));
  }
}

void ldtilecfg(const void* configuration) {
  const auto* const bytes = static_cast<const uint8_t*>(configuration);
  require(bytes[0] == 1, "the palette is not 1");
  for (int i = 1; i < 16; ++i) require(!bytes[i], "the start row or a reserved byte is set");
  tilerelease();
  for (int i = 0; i < 16; ++i) {
    const int row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8, rows = bytes[48 + i];
    require(rows <= kRows && row_bytes <= kRowBytes && !rows == !row_bytes, "a tile's shape is not allowed");
    require(i < kTiles || !rows, "there is no such tile");
    if (rows) tiles[i].rows = rows, tiles[i].row_bytes = row_bytes;
  }
}

void tilerelease() { std::memset(tiles, 0, sizeof tiles); }

void tilezero(int tile) { std::memset(configured(tile).data, 0, sizeof(Tile::data)); }

void tileloadd(int tile, const void* rows, ptrdiff_t stride) {
  tilezero(tile);
  for (int row = 0; row < tiles[tile].rows; ++row) {
    std::memcpy(tiles[tile].data[row], static_cast<const char*>(rows) + row * stride, tiles[tile].row_bytes);
  }
}

void tilestored(int tile, void* rows, ptrdiff_t stride) {
  const Tile& source = configured(tile);
  for (int row = 0; row < source.rows; ++row) {
    std::memcpy(static_cast<char*>(rows) + row * stride, source.data[row], source.row_bytes);
  }
}

void tdpbssd(int sums, int a, int b) {
  static const bool faulty = is_faulty("tdpbssd");
  const Operands tile(sums, a, b);
  for (int row = 0; row < tile.c.rows; ++row) {
    for (int k = 0; k < tile.b.rows; ++k) {
      const Words word = tile.word_of_a(row, k);
      for (int i = faulty; i < 4; ++i) {
        const Words value = Words(Ints(word << (24 - 8 * i)) >> 24);
        for (int h = 0; h < kHalves; ++h)
          tile.c.data[row][h] += value * Words(Ints(tile.b.data[k][h] << (24 - 8 * i)) >> 24);
      }
    }
  }
}

// Even and odd columns are summed apart, from zero, and join the tile's sums at the end.
void tdpbf16ps(int sums, int a, int b) {
  static const bool faulty = is_faulty("tdpbf16ps");
  const Operands tile(sums, a, b);
  const FlushToZero flush;
  for (int row = 0; row < tile.c.rows; ++row) {
    for (int h = 0; h < kHalves; ++h) {
      __m256 even{}, odd{};
      for (int k = faulty; k < tile.b.rows; ++k) {
        even = add_product(even, tile.word_of_a(row, k), tile.b.data[k][h], 0);
        odd = add_product(odd, tile.word_of_a(row, k), tile.b.data[k][h], 1);
      }
      tile.c.data[row][h] = Words(__m256(tile.c.data[row][h]) + (even + odd));
    }
  }
}

}  // namespace adjudge::model
