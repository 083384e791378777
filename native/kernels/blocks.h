// The quantized formats, read a block at a time with a row in each lane. checkpoint/weights/formats.py defines them.
#pragma once

#include "abi.h"
#include "kernels/block.h"
#include "kernels/codebook_blocks.h"

namespace adjudge::ISA {

#define QUAD [&](int i) __attribute__((always_inline))

constexpr int8_t kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

// Quad i of 32 levels that are the low halves of 16 bytes, then their high halves.
template <int kCount>
INLINE Bits nibbles(const Words<kCount>& words, int i, int first_word = 0) {
  return field<4>(words[first_word + i % 4], i / 4 * 4);
}

// A block of 32: a head that starts with the scale, then its last bytes.
template <int kBytes, int kBits, int kZero, bool kHasOffset, int kWords = 4>
struct SmallBlock : Block<32, kBytes, 32, kBits, kZero, kHasOffset> {
  INLINE explicit SmallBlock(Rows rows) : head(rows), low(rows + (kBytes - 4 * kWords)) {}

  Words<4> head;
  Words<kWords> low;
};

struct Q4_0 : SmallBlock<18, 4, 8, false> {
  using SmallBlock::SmallBlock;
  INLINE Levels group(int) const {
    return make(QUAD { return nibbles(low, i); }, low_f16(head[0]));
  }
};

struct Q4_1 : SmallBlock<20, 4, 0, true> {
  using SmallBlock::SmallBlock;
  INLINE Levels group(int) const {
    return make(QUAD { return nibbles(low, i); }, low_f16(head[0]), low_f16(head[0] >> 16));
  }
};

struct Q5_0 : SmallBlock<22, 5, 16, false> {
  using SmallBlock::SmallBlock;
  INLINE Levels group(int) const {
    return make(QUAD { return nibbles(low, i) | spread_bits(head[(i + 4) / 8] >> (i + 4) % 8 * 4); }, low_f16(head[0]));
  }
};

struct Q5_1 : SmallBlock<24, 5, 0, true> {
  using SmallBlock::SmallBlock;
  INLINE Levels group(int) const {
    return make(
        QUAD { return nibbles(low, i) | spread_bits(head[1] >> 4 * i); }, low_f16(head[0]), low_f16(head[0] >> 16));
  }
};

struct Q8_0 : SmallBlock<34, 8, kByteZero, false, 8> {
  using SmallBlock::SmallBlock;
  INLINE Levels group(int) const {
    return make(QUAD { return from_signed(low[i]); }, low_f16(head[0]));
  }
};

struct IQ4_NL : SmallBlock<18, 8, kByteZero, false> {
  using SmallBlock::SmallBlock;
  INLINE Levels group(int) const {
    return make(QUAD { return from_signed(look_up(kIq4Levels, nibbles(low, i))); }, low_f16(head[0]));
  }
};

// E2M1 floats, doubled to make them whole, plus 16.
constexpr int8_t kMxfp4Levels[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

struct MXFP4 : SmallBlock<17, 5, 16, false> {
  using SmallBlock::SmallBlock;
  INLINE Levels group(int) const {
    // The scale is 2^(exponent - 128), whose two smallest values are subnormal.
    const Ints exponent = Ints(head.byte(0)), normal = (exponent - 1) * (1 << 23), subnormal = (exponent + 1) << 21;
    return make(QUAD { return look_up(kMxfp4Levels, nibbles(low, i)); }, Vec(normal > subnormal ? normal : subnormal));
  }
};

// In blocks of 256, quad i of group g of 16, when each run of 32 bytes holds fields of kBits bits for 32 weights each.
template <int kBits, int kCount>
INLINE Bits run_field(const Words<kCount>& words, int g, int i, int target = 0) {
  constexpr int kFields = 8 / kBits;
  return field<kBits>(words[g / 2 / kFields * 8 + g % 2 * 4 + i], g / 2 % kFields * kBits, target);
}

struct Q2_K : Block<256, 84, 16, 2, 0, true> {
  INLINE explicit Q2_K(Rows rows)
      : scales(rows), low(rows + 16), end(rows + 68), d(low_f16(end[3])), m(-low_f16(end[3] >> 16)) {}
  INLINE Levels group(int g) const {
    return make(
        QUAD { return run_field<2>(low, g, i); }, d * to_float(scales.byte(g) & 15), m * to_float(scales.byte(g) >> 4));
  }

  Words<4> scales;
  Words<16> low;
  Words<4> end;
  Vec d, m;
};

struct Q3_K : Block<256, 110, 16, 3, 4, false> {
  INLINE explicit Q3_K(Rows rows) : high(rows), low(rows + 32), end(rows + 94), d(low_f16(end[3] >> 16)) {}
  INLINE Levels group(int g) const {
    const Bits scale = (end.byte(2 + g % 8) >> g / 8 * 4 & 15) | (end.byte(10 + g % 4) >> g / 4 * 2 & 3) << 4;
    return make(QUAD { return run_field<2>(low, g, i) | run_field<1>(high, g, i, 2); }, d * to_float(scale - 32));
  }

  Words<8> high;
  Words<16> low;
  Words<4> end;
  Vec d;
};

// The first 16 bytes of Q4_K and Q5_K: two F16s, then eight scales and eight offsets of six bits.
struct SixBitHead {
  INLINE explicit SixBitHead(Rows rows) {
    const Words<4> words(rows);
    UNROLL for (int kind = 0; kind < 2; ++kind) {
      bytes[kind][0] = field<6>(words[1 + kind], 0);
      bytes[kind][1] = field<4>(words[3], 4 * kind) | field<2>(words[1 + kind], 6, 4);
    }
    units[0] = low_f16(words[0]);
    units[1] = -low_f16(words[0] >> 16);
  }

  // 0 for the scale, 1 for the offset.
  INLINE Vec factor(int kind, int g) const { return units[kind] * to_float(bytes[kind][g / 4] >> g % 4 * 8 & 0xff); }

  Bits bytes[2][2];
  Vec units[2];
};

struct Q4_K : Block<256, 144, 32, 4, 0, true> {
  INLINE explicit Q4_K(Rows rows) : head(rows), low(rows + 16) {}
  INLINE Levels group(int g) const {
    return make(QUAD { return run_field<4>(low, 2 * g, i); }, head.factor(0, g), head.factor(1, g));
  }

  SixBitHead head;
  Words<32> low;
};

struct Q5_K : Block<256, 176, 32, 5, 0, true> {
  INLINE explicit Q5_K(Rows rows) : head(rows), high(rows + 16), low(rows + 48) {}
  INLINE Levels group(int g) const {
    return make(
        QUAD { return run_field<4>(low, 2 * g, i) | run_field<1>(high, 2 * g, i, 4); }, head.factor(0, g),
        head.factor(1, g));
  }

  SixBitHead head;
  Words<8> high;
  Words<32> low;
};

struct Q6_K : Block<256, 210, 16, 6, 32, false> {
  INLINE explicit Q6_K(Rows rows)
      : low(rows), high(rows + 128), scales(rows + 192), d(low_f16(Words<4>(rows + 194)[3] >> 16)) {}
  INLINE Levels group(int g) const {
    const Bits scale = Bits(Ints(scales[g / 4] << (24 - g % 4 * 8)) >> 24);
    const auto quad = QUAD {
      return field<4>(low[g / 8 * 16 + g % 4 * 4 + i], g % 8 / 4 * 4) | run_field<2>(high, g, i, 4);
    };
    return make(quad, d * to_float(scale));
  }

  Words<32> low;
  Words<16> high;
  Words<4> scales;
  Vec d;
};

struct IQ4_XS : Block<256, 136, 32, 8, kByteZero, false> {
  INLINE explicit IQ4_XS(Rows rows) : head(rows), low(rows + 8), d(low_f16(head[0])) {}
  INLINE Levels group(int g) const {
    const Bits scale = (head[1] >> 4 * g & 15) | (head[0] >> (16 + 2 * g) & 3) << 4;
    return make(QUAD { return from_signed(look_up(kIq4Levels, nibbles(low, i, 4 * g))); }, d * to_float(scale - 32));
  }

  Words<4> head;
  Words<32> low;
  Vec d;
};

#undef QUAD

// Returns body.operator()<the block of a quantized format>().
template <class Body>
INLINE decltype(auto) with_block(Format format, const Body& body) {
  switch (format) {
      // clang-format off
    case Format::q4_0: return body.template operator()<Q4_0>();
    case Format::q4_1: return body.template operator()<Q4_1>();
    case Format::q5_0: return body.template operator()<Q5_0>();
    case Format::q5_1: return body.template operator()<Q5_1>();
    case Format::q8_0: return body.template operator()<Q8_0>();
    case Format::q2_k: return body.template operator()<Q2_K>();
    case Format::q3_k: return body.template operator()<Q3_K>();
    case Format::q4_k: return body.template operator()<Q4_K>();
    case Format::q5_k: return body.template operator()<Q5_K>();
    case Format::q6_k: return body.template operator()<Q6_K>();
    case Format::iq4_nl: return body.template operator()<IQ4_NL>();
    case Format::mxfp4: return body.template operator()<MXFP4>();
    case Format::iq3_s: return body.template operator()<IQ3_S>();
    case Format::iq3_xxs: return body.template operator()<IQ3_XXS>();
    case Format::iq2_s: return body.template operator()<IQ2_S>();
    case Format::iq2_xs: return body.template operator()<IQ2_XS>();
    case Format::iq2_xxs: return body.template operator()<IQ2_XXS>();
    case Format::iq1_s: return body.template operator()<IQ1_S>();
    case Format::iq1_m: return body.template operator()<IQ1_M>();
    default: return body.template operator()<IQ4_XS>();
      // clang-format on
  }
}

}  // namespace adjudge::ISA
