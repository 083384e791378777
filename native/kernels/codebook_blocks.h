// The formats of one to three bits, whose blocks of 256 hold indices into a codebook of runs of four or eight weights.
//
// Each entry is a load for each row. A block therefore first writes its indices, signs and scales to memory, and its
// groups are then read in a loop: unrolled, they would not fit the processor's cache of decoded instructions.
#pragma once

#include "kernels/block.h"

namespace adjudge::ISA {

template <int kBytes, int kGroupSize, int kEntrySize, int kBits, int kZero>
struct CodebookBlock : Block<256, kBytes, kGroupSize, kBits, kZero, false> {
  using Levels = typename CodebookBlock::Block::Levels;
  using Bytes = uint8_t __attribute__((vector_size(sizeof(Bits))));
  static constexpr bool kUnrolled = false;

  INLINE explicit CodebookBlock(Rows rows) : codebook(rows.codebook) {}

  // Sets the four indices from 4 * `word` on, from their low and their high bytes.
  INLINE void set_indices(int word, Bits low, Bits high = Bits{}) {
    indices[word][0] = Bits(interleave<16, 1, false>(Bytes(low), Bytes(high)));
    indices[word][1] = Bits(interleave<16, 1, true>(Bytes(low), Bytes(high)));
  }

  // A group whose levels are still the codebook's bytes.
  INLINE Levels entries(unsigned g) const {
    constexpr int kEntries = kGroupSize / kEntrySize;
    const char* const first = reinterpret_cast<const char*>(indices[g * kEntries / 4]) + g * kEntries % 4 * 2;
    Levels group{{}, {scales[g]}};
    UNROLL for (int i = 0; i < kEntries; ++i) {
      const auto entry = [&](int row) __attribute__((always_inline)) {
        const int place = (i / 4 * 2 + row % 4 / 2) * sizeof(Bits) + row / 4 * kChunkBytes + row % 2 * 8 + i % 4 * 2;
        return codebook + size_t(load_scalar<uint16_t>(first + place)) * kEntrySize;
      };
      if constexpr (kEntrySize == 4) {
        group.levels[i] = gather<uint32_t>(entry);
      } else {  // Of every four rows, `a` has the first two and `b` the others, so no word leaves its chunk.
        const Bits a = gather<uint64_t>([&](int k) __attribute__((always_inline)) { return entry(k + k / 2 * 2); });
        const Bits b = gather<uint64_t>([&](int k) __attribute__((always_inline)) { return entry(k + k / 2 * 2 + 2); });
        group.levels[2 * i] = Bits(shuffle(Vec(a), Vec(b), [](int lane) { return first_word(lane); }));
        group.levels[2 * i + 1] = Bits(shuffle(Vec(a), Vec(b), [](int lane) { return first_word(lane) + 1; }));
      }
    }
    return group;
  }

  // The entries are magnitudes, and bit i of a group's `signs` negates its weight i.
  INLINE Levels group(int g) const {
    Levels group = entries(g);
    UNROLL for (int i = 0; i < Levels::kQuads; ++i) {
      const Bytes negative = Bytes(flags(signs[g], 4 * i, 0xff));
      group.levels[i] = Bits((Bytes(group.levels[i]) ^ negative) - negative + uint8_t(kZero));
    }
    return group;
  }

  const int8_t* codebook;
  Bits indices[64 / kEntrySize][2], signs[256 / kGroupSize];
  Vec scales[256 / kGroupSize];

 private:
  static constexpr int first_word(int lane) { return lane % 4 / 2 * kLanes + lane / 4 * 4 + lane % 2 * 2; }
};

INLINE Vec leading_f16(Rows rows) { return low_f16(Words<4>(rows)[0]); }
INLINE Vec odd_multiple(Vec unit, Bits count) { return unit * to_float(count + count + 1); }

// Each byte has seven signs. The eighth makes the number of negative weights even.
INLINE Bits with_eighth_signs(Bits sevens) {
  Bits parity = sevens ^ sevens >> 4;
  parity ^= parity >> 2;
  parity ^= parity >> 1;
  return sevens | field<1>(parity, 0, 7);
}

// The 32 signs that a word's low 28 bits stand for.
INLINE Bits unpack_signs(Bits word) {
  return with_eighth_signs((word & 0x7f) | (word << 1 & 0x7f00) | (word << 2 & 0x7f0000) | (word << 3 & 0x7f000000));
}

// A lane's lowest four fields of kBits bits, in a byte each.
template <int kBits>
INLINE Bits spread_fields(Bits fields) {
  constexpr uint32_t kTwoFields = (1 << 2 * kBits) - 1;
  const Bits pairs = (fields & kTwoFields) | (fields << (16 - 2 * kBits) & kTwoFields << 16);
  return field<kBits>(pairs | pairs << (8 - kBits), 0);
}

// The constructors are compiled once, for both the product with one token and the staging.

struct IQ3_S : CodebookBlock<110, 32, 4, 5, 16> {
  [[gnu::noinline]] explicit IQ3_S(Rows rows) : CodebookBlock(rows) {
    const Vec d = leading_f16(rows);
    const Words<16> low(rows + 2);
    const Words<12> rest(rows + 62);  // after a word of `low`: two of high bits, eight of signs and one of scales
    UNROLL for (int i = 0; i < 16; ++i) set_indices(i, low[i], flags(rest[1 + i / 8], i % 8 * 4, 1));
    UNROLL for (int g = 0; g < kGroups; ++g) {
      signs[g] = rest[3 + g];
      scales[g] = odd_multiple(d, rest[11] >> 4 * g & 15);
    }
  }

  // Its magnitudes are odd and below 16, so 16 - magnitude is 16 + magnitude with four bits flipped.
  INLINE Levels group(int g) const {
    Levels group = entries(g);
    UNROLL for (int i = 0; i < Levels::kQuads; ++i) group.levels[i] ^= flags(signs[g], 4 * i, 30) ^ kEachByte * kZero;
    return group;
  }
};

struct IQ3_XXS : CodebookBlock<98, 32, 4, 7, 64> {
  [[gnu::noinline]] explicit IQ3_XXS(Rows rows) : CodebookBlock(rows) {
    const Vec d = leading_f16(rows) * 0.25f;
    const Words<24> words(rows + 2);
    for (int g = 0; g < kGroups; ++g) {
      set_indices(2 * g, words[2 * g]);
      set_indices(2 * g + 1, words[2 * g + 1]);
      signs[g] = unpack_signs(words[16 + g]);
      scales[g] = odd_multiple(d, words[16 + g] >> 28);
    }
  }
};

struct IQ2_S : CodebookBlock<82, 16, 8, 7, 64> {
  [[gnu::noinline]] explicit IQ2_S(Rows rows) : CodebookBlock(rows) {
    const Vec d = leading_f16(rows) * 0.125f;
    const Words<20> words(rows + 2);  // eight of low bytes, eight of signs, two of high bits and two of scales
    for (int i = 0; i < 8; ++i) set_indices(i, words[i], spread_fields<2>(words.byte(64 + i)));
    for (int g = 0; g < kGroups; ++g) {
      signs[g] = words[8 + g / 2] >> g % 2 * 16;
      scales[g] = odd_multiple(d, words[18 + g / 8] >> g % 8 * 4 & 15);
    }
  }
};

struct IQ2_XS : CodebookBlock<74, 16, 8, 7, 64> {
  [[gnu::noinline]] explicit IQ2_XS(Rows rows) : CodebookBlock(rows) {
    const Vec d = leading_f16(rows) * 0.125f;
    const Words<16> codes(rows + 2);  // two in a word: nine bits of an index, then seven signs
    const Words<4> end(rows + 58);
    for (int i = 0; i < 8; ++i) {
      const Bits a = codes[2 * i], b = codes[2 * i + 1];
      indices[i][0] = interleave<4, 1, false>(a, b) & 0x01ff01ff;
      indices[i][1] = interleave<4, 1, true>(a, b) & 0x01ff01ff;
    }
    for (int g = 0; g < kGroups; ++g) {
      signs[g] = with_eighth_signs((codes[g] >> 9 & 0x7f) | (codes[g] >> 17 & 0x7f00));
      scales[g] = odd_multiple(d, end[2 + g / 8] >> g % 8 * 4 & 15);
    }
  }
};

struct IQ2_XXS : CodebookBlock<66, 32, 8, 7, 64> {
  [[gnu::noinline]] explicit IQ2_XXS(Rows rows) : CodebookBlock(rows) {
    const Vec d = leading_f16(rows) * 0.125f;
    const Words<16> words(rows + 2);
    for (int g = 0; g < kGroups; ++g) {
      set_indices(g, words[2 * g]);
      signs[g] = unpack_signs(words[2 * g + 1]);
      scales[g] = odd_multiple(d, words[2 * g + 1] >> 28);
    }
  }
};

// Entries are -1, 0 or 1, plus an eighth, or minus one where bit i of a group's `signs` is set for its entry i.
// Levels count eighths.
template <int kBytes, int kGroupSize, int kBits, int kZero>
struct TernaryBlock : CodebookBlock<kBytes, kGroupSize, 8, kBits, kZero> {
  using TernaryBlock::CodebookBlock::CodebookBlock;

  INLINE auto group(int g) const {
    using Bytes = typename TernaryBlock::Bytes;
    auto group = this->entries(g);
    UNROLL for (int i = 0; i < kGroupSize / 4; ++i) {
      const Bits negative = Bits(Ints(this->signs[g] << (31 - i / 2 * (kGroupSize == 16))) >> 31);
      const Bits middle = kEachByte * (kZero + 1) - (negative & kEachByte * 2);
      group.levels[i] = Bits(Bytes(field<5>(group.levels[i], 0, 3)) + Bytes(middle));
    }
    return group;
  }
};

// One sign serves a whole group.
struct IQ1_S : TernaryBlock<50, 32, 5, 16> {
  [[gnu::noinline]] explicit IQ1_S(Rows rows) : TernaryBlock(rows) {
    const Vec d = leading_f16(rows) * 0.125f;
    const Words<12> words(rows + 2);
    for (int g = 0; g < kGroups; ++g) {
      const Bits rest = words[8 + g / 2] >> g % 2 * 16;  // four times three high bits, a scale of three, and the sign
      set_indices(g, words[g], spread_fields<3>(rest));
      signs[g] = rest >> 15;
      scales[g] = odd_multiple(d, rest >> 12 & 7);
    }
  }
};

// Its levels need only five bits. With six it shares Q6_K's kernels.
struct IQ1_M : TernaryBlock<56, 16, 6, 32> {
  [[gnu::noinline]] explicit IQ1_M(Rows rows) : TernaryBlock(rows) {
    const Words<12> words(rows);  // eight of low bytes, then a nibble for each entry: three high bits and a sign
    const Words<4> end(rows + 40);
    // Each of the last four halves has four scales of three bits, then a nibble of the block's scale.
    const Bits nibbles = (end[2] >> 12 & 0x000f000f) | (end[3] >> 4 & 0x0f000f00);
    const Vec d = low_f16((nibbles | nibbles >> 12) & 0xffff) * 0.125f;
    for (int i = 0; i < 8; ++i) set_indices(i, words[i], field<3>(spread_fields<4>(words[8 + i / 2] >> i % 2 * 16), 0));
    for (int g = 0; g < kGroups; ++g) {
      const Bits pair = words.byte(32 + g);
      signs[g] = (pair >> 3 & 1) | (pair >> 6 & 2);
      scales[g] = odd_multiple(d, end[2 + g / 8] >> (g / 4 % 2 * 16 + g % 4 * 3) & 7);
    }
  }
};

}  // namespace adjudge::ISA
