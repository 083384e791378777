// The plain formats, read along a row.
#pragma once

#include "abi.h"
#include "kernels/vector.h"

namespace adjudge::ISA {

// `read` widens the values from `index` on, at most `lanes` of them.
struct F32 {
  static constexpr int kBytes = 4;
  INLINE static Vec read(const char* row, int index, int lanes) { return load(row + kBytes * index, lanes); }
};

struct F16 {
  static constexpr int kBytes = 2;
  INLINE static Vec read(const char* row, int index, int lanes) {
    return from_f16(load<Shorts>(row + kBytes * index, lanes));
  }
};

struct BF16 {
  static constexpr int kBytes = 2;
  INLINE static Vec read(const char* row, int index, int lanes) {
    return from_bf16(load<Shorts>(row + kBytes * index, lanes));
  }
};

// Calls `body` with a plain format's element type.
template <class Body>
INLINE void with_element(Format format, const Body& body) {
  if (format == Format::f32) return body(F32{});
  if (format == Format::f16) return body(F16{});
  body(BF16{});
}

INLINE bool is_plain(Format format) { return format <= Format::bf16; }

// Long sums go in slices, each from zero, which keeps their rounding error small. Both kinds of product cut a plain
// format's depth alike, and so give the same bits.
// A slice of a panel stays in the L1 cache while a block's weights pass by: 16 KiB with AVX2, 32 KiB with AVX-512.
// Twice these depths were slower, and so was prefetching into the L1 cache.
constexpr int kSliceDepth = kLanes == 16 ? 128 : 256;
INLINE int even_slice_depth(int depth) { return round_up(divide_up(depth, divide_up(depth, kSliceDepth)), 32); }

INLINE const char* row_of(const Weight& weight, ptrdiff_t row) { return weight.data + row * weight.row_bytes; }

// Writes a stored row's values [first, end) to the same places of `target`, as floats.
template <class Element>
INLINE void widen(const char* row, int first, int end, float* target) {
  int i = first;
  _Pragma("GCC unroll 4") for (; i + kLanes <= end; i += kLanes) store(target + i, Element::read(row, i, kLanes));
  if (i < end) store(target + i, Element::read(row, i, end - i), end - i);
}

}  // namespace adjudge::ISA
