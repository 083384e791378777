// Reading stored weights so that each lane holds one row, and dot products of bytes.
#pragma once

#include "kernels/vector.h"

namespace adjudge::ISA {

// The same place in each of kLanes rows.
struct Rows {
  const char* first;
  ptrdiff_t stride;
  const int8_t* codebook = nullptr;

  INLINE Rows operator+(ptrdiff_t bytes) const { return {first + bytes, stride, codebook}; }
};

constexpr int kChunkBytes = 16;

template <class Scalar>
INLINE Scalar load_scalar(const void* source) {
  Scalar value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

// A chunk of every fourth row.
INLINE Bits load_chunks(const char* row, ptrdiff_t four_strides) {
#if defined(ISA_AVX512) && !defined(EMULATE_AVX512)
  const auto chunk = [&](int i) { return _mm_loadu_si128(reinterpret_cast<const __m128i*>(row + i * four_strides)); };
  __m512i chunks = _mm512_zextsi128_si512(chunk(0));
  chunks = _mm512_mask_broadcast_i32x4(chunks, 0x00f0, chunk(1));
  chunks = _mm512_mask_broadcast_i32x4(chunks, 0x0f00, chunk(2));
  return Bits(_mm512_mask_broadcast_i32x4(chunks, 0xf000, chunk(3)));
#elif defined(ISA_AVX2)
  return Bits(
      _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(row + four_strides), reinterpret_cast<const __m128i*>(row)));
#else
  Bits chunks;
  UNROLL for (int i = 0; i < kLanes / 4; ++i) {
    std::memcpy(reinterpret_cast<char*>(&chunks) + i * kChunkBytes, row + i * four_strides, kChunkBytes);
  }
  return chunks;
#endif
}

#if defined(ISA_AVX512)
// Two chunks of a row, then two of another.
INLINE Bits two_rows(const char* row, ptrdiff_t distance) {
  const __m256i first = __m256i(load<Shorts>(row)), second = __m256i(load<Shorts>(row + distance));
  const __m512i lower = _mm512_castsi256_si512(first);
  return Bits(_mm512_maskz_inserti64x4(0xff, lower, second, 1));
}
#endif

// chunks[c][j] gets chunk c of rows j, j + 4 and so on. It is done with a few rows' cache lines before it touches the
// next, because rows whose stride is a power of two compete for one set of the L1 cache.
template <int kChunks>
INLINE void load_all_chunks(Rows rows, Bits (&chunks)[kChunks][4]) {
  const char* row = rows.first;
  UNROLL for (int j = 0; j < 4; ++j, row += rows.stride) {
    asm volatile("" : "+r"(row));  // or GCC keeps a pointer to every row, on the stack
    int c = 0;
#if defined(ISA_AVX512)
    UNROLL for (; c + 2 <= kChunks; c += 2) {  // which takes half the loads
      const Bits low = two_rows(row + c * kChunkBytes, 4 * rows.stride);
      const Bits high = two_rows(row + c * kChunkBytes + 8 * rows.stride, 4 * rows.stride);
      chunks[c][j] = shuffle(low, high, [](int lane) { return lane / 4 * 8 + lane % 4; });
      chunks[c + 1][j] = shuffle(low, high, [](int lane) { return lane / 4 * 8 + lane % 4 + 4; });
    }
#endif
    UNROLL for (; c < kChunks; ++c) chunks[c][j] = load_chunks(row + c * kChunkBytes, 4 * rows.stride);
  }
}

// words[i] is the i-th four bytes of each row.
template <int kCount>
struct Words {
  INLINE explicit Words(Rows rows) {
    load_all_chunks(rows, chunks);
    UNROLL for (auto& chunk : chunks) {
      interleave_pairs<4, 1, 2>(chunk);
      interleave_pairs<4, 1, 1>(chunk);
    }
  }

  INLINE Bits operator[](int index) const { return chunks[index / 4][index % 4]; }
  INLINE Bits byte(int index) const { return (*this)[index / 4] >> 8 * (index % 4) & 0xff; }

  Bits chunks[kCount / 4][4];
};

// halves[i] is the i-th two bytes of each row.
template <int kCount>
struct Halves {
  INLINE explicit Halves(Rows rows) {
    transpose(rows);
    asm("" : "+m"(chunks));  // half a vector is widened from memory without a shuffle
  }

  INLINE Shorts operator[](int index) const { return load<Shorts>(reinterpret_cast<const Shorts*>(chunks) + index); }

  Bits chunks[kCount / 8][4];

 private:
  using Wide = uint16_t __attribute__((vector_size(sizeof(Bits))));
  using Longs = uint64_t __attribute__((vector_size(sizeof(Bits))));

#if defined(ISA_AVX512)
  // Two chunks are read at a time, from rows j and j + 8.
  INLINE void transpose(Rows rows) {
    Wide pairs[kCount / 16][8];
    const char* row = rows.first;
    UNROLL for (int j = 0; j < 8; ++j, row += rows.stride) {
      asm volatile("" : "+r"(row));
      UNROLL for (int c = 0; c < kCount / 16; ++c) pairs[c][j] =
          Wide(two_rows(row + 2 * c * kChunkBytes, 8 * rows.stride));
    }
    UNROLL for (int c = 0; c < kCount / 16; ++c) {
      interleave_pairs<8, 1, 1>(pairs[c]);
      interleave_pairs<8, 2, 2>(pairs[c]);
      // Each eight bytes now hold one half of four rows. Vectors 0, 2, 1 and 3 have a chunk's halves in that order.
      UNROLL for (int i = 0; i < 4; ++i) {
        const Longs low = Longs(pairs[c][i % 2 * 2 + i / 2]), high = Longs(pairs[c][i % 2 * 2 + i / 2 + 4]);
        chunks[2 * c][i] = Bits(shuffle(low, high, [](int lane) { return lane % 2 * 8 + (lane & 2) * 2 + lane / 4; }));
        chunks[2 * c + 1][i] =
            Bits(shuffle(low, high, [](int lane) { return lane % 2 * 8 + (lane & 2) * 2 + lane / 4 + 2; }));
      }
    }
  }
#else
  INLINE void transpose(Rows rows) {
    load_all_chunks(rows, chunks);
    UNROLL for (auto& chunk : chunks) {
      const Wide a = Wide(chunk[0]), b = Wide(chunk[1]), c = Wide(chunk[2]), d = Wide(chunk[3]);
      join(Bits(interleave<8, 1, false>(a, b)), Bits(interleave<8, 1, false>(c, d)), chunk);
      join(Bits(interleave<8, 1, true>(a, b)), Bits(interleave<8, 1, true>(c, d)), chunk + 2);
    }
  }

  // Word 4i + k of `even` is half k of rows 4i and 4i + 1, and of `odd` that of rows 4i + 2 and 4i + 3.
  INLINE static void join(Bits even, Bits odd, Bits* target) {
    target[0] = interleave<4, 1, false>(even, odd);
    target[1] = interleave<4, 1, true>(even, odd);
    if constexpr (kLanes == 8) {  // which has no shuffle of two sources across its halves
      constexpr auto gather = [](int lane) { return lane % 2 * 2 + lane / 2; };
      UNROLL for (int i = 0; i < 2; ++i) target[i] = Bits(shuffle(Longs(target[i]), Longs(target[i]), gather));
    }
  }
#endif
};

INLINE Vec low_f16(Bits words) { return from_f16(__builtin_convertvector(words, Shorts)); }
INLINE Vec to_float(Bits small) { return __builtin_convertvector(Ints(small), Vec); }

// kLanes signed bytes, a lane each.
INLINE Bits extend_bytes(const char* source) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
#if defined(ISA_AVX512) && !defined(EMULATE_AVX512)
  return Bits(_mm512_maskz_cvtepi8_epi32(0xffff, __m128i(load<Bytes>(source))));
#else
  return Bits(__builtin_convertvector(load<Bytes>(source), Ints));
#endif
}

INLINE auto low_bytes(Bits words) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
#if defined(ISA_AVX2)
  const __m256i halves = _mm256_shuffle_epi8(__m256i(words), _mm256_set1_epi32(0x0c080400));
  return Bytes(
      _mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1))));
#elif defined(ISA_NEON)
  return Bytes(Bits(vqtbl1q_u8(uint8x16_t(words), uint8x16_t(Bits{} + 0x0c080400)))[0]);
#else
  return __builtin_convertvector(words, Bytes);
#endif
}

constexpr uint32_t kEachByte = 0x01010101;

// The kBits bits from bit `first` of each byte, moved to bit `target`.
template <int kBits>
INLINE Bits field(Bits bytes, int first, int target = 0) {
  return (first >= target ? bytes >> (first - target) : bytes << (target - first)) & kEachByte * ((1 << kBits) - 1)
                                                                                         << target;
}

// Bit i of each lane's lowest four becomes bit 4 of its byte i.
INLINE Bits spread_bits(Bits bits) {
  const auto spread = [](Bits nibbles) { return (nibbles & 15) * 0x02040810 & kEachByte << 4; };
#if defined(ISA_AVX512)
  const Bits table = spread(Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
  return Bits(_mm512_maskz_permutexvar_epi32(0xffff, __m512i(bits), __m512i(table)));
#else
  return spread(bits);
#endif
}

// Each byte, which is below 16, is replaced by that entry of the table.
INLINE Bits look_up(const int8_t (&table)[16], Bits indices) {
  using Bytes = int8_t __attribute__((vector_size(sizeof(Bits))));
  Bytes bytes;
#if !defined(ISA_PORTABLE)
  UNROLL for (int i = 0; i < kLanes / 4; ++i) std::memcpy(reinterpret_cast<char*>(&bytes) + 16 * i, table, 16);
#endif
#if defined(ISA_AVX512)
  return Bits(_mm512_shuffle_epi8(__m512i(bytes), __m512i(indices)));
#elif defined(ISA_AVX2)
  return Bits(_mm256_shuffle_epi8(__m256i(bytes), __m256i(indices)));
#elif defined(ISA_NEON)
  return Bits(vqtbl1q_s8(bytes, uint8x16_t(indices)));
#else
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = table[Bytes(indices)[i]];
  return Bits(bytes);
#endif
}

// Byte i of each lane is `value` if the lane's bit `first` + i is set, and otherwise 0. `first` is a multiple of 4.
INLINE Bits flags(Bits words, int first, uint8_t value) {
#if defined(ISA_AVX2)
  const Bits places = Bits{0, 4, 8, 12, 0, 4, 8, 12} * kEachByte + first / 8 * kEachByte;
  const Bits picked = Bits(_mm256_shuffle_epi8(__m256i(words), __m256i(places))) & 0x08040201u << first % 8;
  // The instruction negates where a byte's highest bit is set, which is undone beforehand.
  const uint32_t values = first % 8 ? value * 0x010101u | uint32_t(-value) << 24 : value * kEachByte;
  return Bits(_mm256_sign_epi8(_mm256_set1_epi32(values), __m256i(picked)));
#else
  const auto spread = [&](Bits nibbles) { return ((nibbles & 15) * 0x00204081 & kEachByte) * uint32_t(value); };
#if defined(ISA_AVX512)
  const Bits table = spread(Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
  return Bits(_mm512_maskz_permutexvar_epi32(0xffff, __m512i(words >> first), __m512i(table)));
#else
  return spread(words >> first);
#endif
#endif
}

// A vector whose element i is the Element at address(i). Loads and blends do it, since a gather instruction is no
// faster on AMD's processors, and several times slower on Intel's that have the microcode against Downfall.
template <class Element, class Address>
INLINE Bits gather(const Address& address) {
#if defined(ISA_AVX2) || (defined(ISA_AVX512) && !defined(EMULATE_AVX512))
  const auto four = [&](int first) __attribute__((always_inline)) {
    __m256i each[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const Element element = load_scalar<Element>(address(first + i));
      each[i] = sizeof element == 4 ? _mm256_set1_epi32(element) : _mm256_set1_epi64x(element);
      asm("" : "+x"(each[i]));  // or GCC inserts the elements, which only one port can do
    }
    constexpr int kOdd = sizeof(Element) == 4 ? 0xaa : 0xcc, kUpper = sizeof(Element) == 4 ? 0xcc : 0xf0;
    return _mm256_blend_epi32(_mm256_blend_epi32(each[0], each[1], kOdd), _mm256_blend_epi32(each[2], each[3], kOdd),
                              kUpper);
  };
  const auto half = [&](int first) __attribute__((always_inline)) {
    if constexpr (sizeof(Element) == 4) return _mm256_blend_epi32(four(first), four(first + 4), 0xf0);
    return four(first);
  };
#if defined(ISA_AVX2)
  return Bits(half(0));
#else
  return Bits(_mm512_maskz_inserti64x4(0xff, _mm512_castsi256_si512(half(0)), half(32 / sizeof(Element)), 1));
#endif
#else
  typedef Element Elements __attribute__((vector_size(sizeof(Bits))));
  Elements elements{};
  UNROLL for (int i = 0; i < int(sizeof(Bits) / sizeof(Element)); ++i) elements[i] = load_scalar<Element>(address(i));
  return Bits(elements);
#endif
}

// Weights meet activations as unsigned bytes, but with NEON as signed ones. Levels of fewer bits read the same in both.
#if defined(ISA_NEON)
constexpr int kByteZero = 0;
INLINE Bits level(Bits quad, int index) { return Bits(Ints(quad << (24 - 8 * index)) >> 24); }
#else
constexpr int kByteZero = 128;
INLINE Bits level(Bits quad, int index) { return quad >> 8 * index & 0xff; }
#endif
INLINE Bits from_signed(Bits bytes) { return bytes ^ kEachByte * kByteZero; }

// Without VNNI, x86 adds products in 16 bits: first two neighbours, which saturates, and then such pairs, which wraps.
// Weights of eight bits fit if activations are rounded so that the magnitudes of neighbours sum to at most 128, and
// those of the eight values of a run to at most 255, and if each run starts from minus its share of the weights' zero.
// That costs activations up to a bit, and saves a third of the instructions.
constexpr int kWrappingQuads = 4;  // in a run
#if defined(ISA_AVX2) || defined(ISA_AVX512BW)
#define NARROW_SUMS
constexpr bool kNarrowSums = true;

// The sums of two neighbouring products of bytes, and of two neighbouring sums of 16 bits.
using PairSums = uint16_t __attribute__((vector_size(sizeof(Bits))));
#if defined(ISA_AVX2)
INLINE PairSums pair_products(Bits a, Bits b) { return PairSums(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
INLINE Bits widened(PairSums sums) { return Bits(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))); }
#else
INLINE PairSums pair_products(Bits a, Bits b) { return PairSums(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
INLINE Bits widened(PairSums sums) { return Bits(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1))); }
#endif
#else
constexpr bool kNarrowSums = false;
#endif

// Where sums are wide, formats of any range share their kernels.
constexpr int dot_bits(int bits) { return kNarrowSums ? max(bits, 4) : 8; }

// In a register. GCC would load a tile's weights again for each token, which costs AVX-512 a quarter of its speed.
INLINE Bits held(Bits value) {
#if defined(ISA_AVX512) && !defined(EMULATE_AVX512)
  asm volatile("" : "+v"(value));
#endif
  return value;
}

// Four activations, as `Dot` takes them. NEON picks them from a vector of sixteen, which saves three loads in four.
INLINE Bits load_quad(const uint32_t* quads, int quad) {
#if defined(ISA_NEON)
  return load<Bits>(quads + quad / 4 * 4);
#else
  return Bits{} + quads[quad];
#endif
}

// A sum, in each lane, of weights of kBits bits times activations from -127 to 127, four pairs at a time.
template <int kBits, int kQuads>
struct Dot {
  Bits total;

  // `quad` counts from 0 to kQuads - 1.
  INLINE void add([[maybe_unused]] int quad, Bits weights, Bits activations) {
#if defined(NARROW_SUMS)
    constexpr int kRun = kBits == 8 ? kWrappingQuads : min(kQuads, 1 << max(0, 7 - kBits));  // so many fit in 16 bits
    const PairSums pairs = pair_products(weights, activations);
    partial = quad % kRun || kBits == 8 ? partial + pairs : pairs;
    if ((quad + 1) % kRun == 0) {
      total += widened(partial);
      asm volatile("" : "+v"(total));  // or GCC puts off all the additions, and spills their terms
    } else {
      asm volatile("" : "+v"(partial));
    }
#elif defined(ISA_AVX512) && defined(EMULATE_AVX512)
    total = Bits(_mm512_dpbusd_epi32(__m512i(total), __m512i(weights), __m512i(activations)));
#elif defined(ISA_AVX512)
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(weights), "v"(activations));
#elif defined(ISA_NEON) && defined(__ARM_FEATURE_DOTPROD)
    const int8x16_t w = int8x16_t(weights), x = int8x16_t(activations);
    if (quad % 4 == 0) total = Bits(vdotq_laneq_s32(Ints(total), w, x, 0));
    if (quad % 4 == 1) total = Bits(vdotq_laneq_s32(Ints(total), w, x, 1));
    if (quad % 4 == 2) total = Bits(vdotq_laneq_s32(Ints(total), w, x, 2));
    if (quad % 4 == 3) total = Bits(vdotq_laneq_s32(Ints(total), w, x, 3));
#else
    using Pairs = int16_t __attribute__((vector_size(sizeof(Bits))));
    const auto add_halves = [&](Pairs products) {
      total += Bits((Ints(Bits(products) << 16) >> 16) + (Ints(products) >> 16));
    };
    add_halves(Pairs(weights & 0x00ff00ff) * (Pairs(activations << 8) >> 8));
    add_halves(Pairs(weights >> 8 & 0x00ff00ff) * (Pairs(activations) >> 8));
#endif
  }

#if defined(NARROW_SUMS)
  INLINE void start_run(uint32_t start) { partial = PairSums(Bits{} + start); }

  PairSums partial{};
#endif
};

#if defined(NARROW_SUMS)
// For each of the two runs of 32 activations: -kByteZero times the sum of its even pairs, and of its odd ones.
INLINE void write_run_starts(const uint32_t* quads, uint32_t& first, uint32_t& second) {
  __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(char(kByteZero)), load<__m256i>(quads));
  sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0b01001110));
  sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0b10110001));
  const __m256i starts = _mm256_sub_epi16(__m256i{}, sums);
  first = _mm256_extract_epi32(starts, 0), second = _mm256_extract_epi32(starts, kWrappingQuads);
}
#endif

// Adding an integer below 2^22 to the bits of this number gives the bits of their sum, so a dot product that starts
// from it needs no conversion.
constexpr float kFloatBase = 0x1.8p23f;

// (sum - kFloatBase) * scale, where `shift` is exactly -kFloatBase * scale.
INLINE Vec scaled(Bits sum, Vec scale, [[maybe_unused]] Vec shift) {
#if defined(ISA_AVX2) || defined(ISA_NEON) || (defined(ISA_AVX512) && !defined(EMULATE_AVX512))
  return fma(Vec(sum), scale, shift);
#else
  return (Vec(sum) - kFloatBase) * scale;
#endif
}

}  // namespace adjudge::ISA
