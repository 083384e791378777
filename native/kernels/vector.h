// The vector type that all kernels are written over. Only this file, bytes.h, x86/ and arm/ know instructions.
//
// Code in kernels/ is compiled once for each instruction set, so it must not instantiate functions that live outside
// the ISA namespace (most of the standard library): the linker would keep any one copy, and might hand AVX-512 code
// to a machine without it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(ISA_AVX512) && defined(EMULATE_AVX512)
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#elif defined(ISA_AVX2) || defined(ISA_AVX512)
#include <immintrin.h>
#elif defined(ISA_NEON)
#include <arm_neon.h>
#endif

// Builds for tests would take minutes to compile with all that unrolled.
#if defined(EMULATE_AVX512) || defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define INLINE inline
#define UNROLL
#else
#define INLINE [[gnu::always_inline]] inline
#define UNROLL _Pragma("GCC unroll 32")
#endif

namespace adjudge::ISA {

// A register tile holds kTileSums vectors: enough to cover the latency of two multiply-add units, with room left for
// the operands in 16 registers, or in the 32 of AVX-512 and NEON.
#if defined(ISA_AVX512)
constexpr int kLanes = 16, kTileSums = 24;
#elif defined(ISA_AVX2)
constexpr int kLanes = 8, kTileSums = 12;
#elif defined(ISA_NEON)
constexpr int kLanes = 4, kTileSums = 24;
#else
constexpr int kLanes = 4, kTileSums = 12;
#endif

constexpr int kCacheLine = 64, kLineFloats = kCacheLine / sizeof(float);

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // also what a comparison gives: -1 or 0 in each lane
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

INLINE constexpr int min(int a, int b) { return a < b ? a : b; }
INLINE constexpr int max(int a, int b) { return a > b ? a : b; }
INLINE constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }
INLINE constexpr int round_up(int a, int b) { return divide_up(a, b) * b; }

// Reads `count` lanes from any address. The other lanes are zero, and their memory is not touched.
template <class V = Vec>
INLINE V load(const void* source, int count = kLanes) {
  if (count >= kLanes) [[likely]] {
    V whole;
    std::memcpy(&whole, source, sizeof whole);
    return whole;
  }
  V part{};
  std::memcpy(&part, source, count * sizeof part[0]);
  return part;
}

INLINE void store(float* target, Vec value, int count = kLanes) {
  using Unaligned = float __attribute__((vector_size(sizeof(Vec)), aligned(4)));
  if (count >= kLanes) [[likely]] {
    *reinterpret_cast<Unaligned*>(target) = value;
  } else {
    const Vec part = value;
    std::memcpy(target, &part, count * sizeof(float));
  }
}

// Asks for a line in the L2 cache. Any address is allowed.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

INLINE Vec splat(float value) { return value - Vec{}; }
INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7fffffff); }

// These two return x where it is NaN, so that damaged weights show in the result.
INLINE Vec at_least(Vec x, Vec floor) { return floor > x ? floor : x; }
INLINE Vec at_most(Vec x, Vec ceiling) { return ceiling < x ? ceiling : x; }

// a * b + c
INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(ISA_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(ISA_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(ISA_NEON)
  return vfmaq_f32(c, a, b);  // where a factor is a `splat`, compilers pick the form that takes one element
#else
  return a * b + c;
#endif
}

// sum += a * b, in place and in order. Left to itself, GCC shuffles a full tile's sums between registers.
INLINE void accumulate(Vec& sum, Vec a, Vec b) {
#if defined(ISA_AVX2) || (defined(ISA_AVX512) && !defined(EMULATE_AVX512))
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fma(a, b, sum);
#endif
}

// The same for the lower half of the lanes. The upper half is either summed too, or becomes zero.
// Zen 4 takes a 512-bit product in two passes, so this one costs it half.
INLINE void accumulate_lower(Vec& sum, Vec a, Vec b) {
#if defined(ISA_AVX512) && !defined(EMULATE_AVX512)
  asm volatile("vfmadd231ps %t2, %t1, %t0" : "+v"(sum) : "v"(a), "v"(b));
#else
  accumulate(sum, a, b);
#endif
}

INLINE Bits extend(Shorts values) {
#if defined(ISA_AVX512) && !defined(EMULATE_AVX512)
  return Bits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(values)));  // GCC 12 warns about the unmasked forms
#elif defined(ISA_AVX2)
  return Bits(_mm256_cvtepu16_epi32(__m128i(values)));
#elif defined(ISA_NEON)
  return vmovl_u16(values);
#else
  return __builtin_convertvector(values, Bits);
#endif
}

INLINE Vec from_bf16(Shorts values) { return Vec(extend(values) << 16); }

INLINE Vec from_f16(Shorts values) {
#if defined(ISA_AVX512) && !defined(EMULATE_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(values));
#elif defined(ISA_AVX2)
  return _mm256_cvtph_ps(__m128i(values));
#elif defined(ISA_NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(values));
#else
  const Bits bits = extend(values), magnitude = bits & 0x7fff;
  const Bits normal = (magnitude << 13) + ((127 - 15) << 23);
  const Bits subnormal = Bits(__builtin_convertvector(Ints(magnitude), Vec) * 0x1p-24f);
  const Bits finite = Ints(magnitude) < 0x0400 ? subnormal : normal;
  return Vec((Ints(magnitude) >= 0x7c00 ? normal | 0x7f800000 : finite) | (bits & 0x8000) << 16);
#endif
}

// To the nearest. What is past the largest F16 becomes that, and NaN stays NaN.
INLINE Shorts to_f16(Vec x) {
  x = at_most(at_least(x, splat(-65504)), splat(65504));
#if defined(ISA_AVX512) && !defined(EMULATE_AVX512)
  return Shorts(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(ISA_AVX2)
  return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(ISA_NEON)
  return vreinterpret_u16_f16(vcvt_f16_f32(x));
#else
  const Vec magnitude = abs(x);
  const Bits normal = (Bits(magnitude) - ((127 - 15) << 23) + 0xfff + (Bits(magnitude) >> 13 & 1)) >> 13;
  const Bits subnormal = Bits(magnitude + 0.5f) - Bits(splat(0.5f));  // whose last place is 2^-24
  const Bits finite = magnitude < 0x1p-14f ? subnormal : normal;
  return __builtin_convertvector((x == x ? finite : Bits{} + 0x7e00) | (Bits(x) >> 16 & 0x8000), Shorts);
#endif
}

// Lane i of the result is lane source(i) of a and b side by side.
template <class V, class Source, int... kLane>
INLINE V shuffle(V a, V b, Source, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source{}(kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a == b){Source{}(kLane)...});
#endif
}

template <class V, class Source>
INLINE V shuffle(V a, V b, Source source) {
  return shuffle(a, b, source, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

template <int kDistance = kLanes / 2>
INLINE float sum(Vec x) {
  x += shuffle(x, x, [](int lane) { return lane ^ kDistance; });
  if constexpr (kDistance > 1) return sum<kDistance / 2>(x);
  return x[0];
}

// One round of a transposition: takes runs of kRun lanes from a and b in turn, within blocks of kBlock lanes, from
// each block's lower or upper half. With blocks of four these are the processor's cheapest shuffles.
template <int kBlock, int kRun, bool kUpper, class V>
INLINE V interleave(V a, V b) {
  return shuffle(a, b, [](int lane) {
    const int run = lane % kBlock / kRun, lanes = sizeof(V) / sizeof(V{}[0]);
    return run % 2 * lanes + lane / kBlock * kBlock + kUpper * kBlock / 2 + run / 2 * kRun + lane % kRun;
  });
}

template <int kBlock, int kRun, int kDistance, class V, int kCount>
INLINE void interleave_pairs(V (&rows)[kCount]) {
  UNROLL for (int i = 0; i < kCount; ++i) {
    if (i & kDistance) continue;
    const V a = rows[i], b = rows[i + kDistance];
    rows[i] = interleave<kBlock, kRun, false>(a, b);
    rows[i + kDistance] = interleave<kBlock, kRun, true>(a, b);
  }
}

INLINE void transpose(Vec (&rows)[kLanes]) {
  interleave_pairs<4, 1, 2>(rows);  // these two transpose each 4 x 4 block; the rest moves whole blocks
  interleave_pairs<4, 1, 1>(rows);
  if constexpr (kLanes >= 8) interleave_pairs<8, 4, 4>(rows);
  if constexpr (kLanes >= 16) interleave_pairs<16, 8, 8>(rows);
}

// Lane i of the result combines all lanes of source[i]: a transposition that folds its halves together as it goes.
template <class V, class Combine>
INLINE V reduce_each(const V (&source)[kLanes], const Combine& combine) {
  V rows[kLanes];
  UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = source[i];
  const auto fold = [&]<int kBlock, int kRun, int kDistance>() __attribute__((always_inline)) {
    interleave_pairs<kBlock, kRun, kDistance>(rows);
    UNROLL for (int i = 0; i < kLanes; ++i) {
      if (!(i & kDistance)) rows[i] = combine(rows[i], rows[i + kDistance]);
    }
  };
  fold.template operator()<4, 1, 2>();
  fold.template operator()<4, 1, 1>();
  if constexpr (kLanes >= 8) fold.template operator()<8, 4, 4>();
  if constexpr (kLanes >= 16) fold.template operator()<16, 8, 8>();
  return rows[0];
}

// Calls `body` with a number from 1 to kMost as a constant.
template <int kMost, class Body>
INLINE void with_count(int count, const Body& body) {
  if (count == kMost) return body(std::integral_constant<int, kMost>{});
  if constexpr (kMost > 1) with_count<kMost - 1>(count, body);
}

// Calls body(column, lanes) across a width. All but the last call have a constant number of lanes.
template <class Body>
INLINE void for_vectors(int width, const Body& body) {
  int column = 0;
  for (; column + kLanes <= width; column += kLanes) body(column, kLanes);
  if (column < width) body(column, width - column);
}

}  // namespace adjudge::ISA
