// Weights as AMX takes its first operand: a tile is 16 rows by 32 columns, in bf16.
//
// That is the order in which files store them, so staging a panel converts it and moves nothing between lanes.
#pragma once

#include "kernels/formats.h"
#include "kernels/x86/token_tiles.h"

namespace adjudge::ISA {

constexpr int kPanelHalves = 2, kPanelRowCount = kPanelHalves * kTileRows;

// Each of these writes one step of one row to kParts consecutive tiles.
template <class Element>
struct RoundedWeights {
  static constexpr int kParts = 1, kStepBytes = kTileDepth * Element::kBytes;

  INLINE static void stage(const char* source, Bits* target) {
    if constexpr (std::is_same_v<Element, BF16>) {
      *target = load<Bits>(source);
    } else {
      *target = to_bf16(Element::read(source, 0, kLanes), Element::read(source, kLanes, kLanes));
    }
  }
};

// A block of Q8_0 is an F16 scale and 32 signed bytes.
struct DequantizedWeights {
  static constexpr int kParts = 1, kStepBytes = 2 + kTileDepth;

  INLINE static void stage(const char* source, Bits* target) {
    const Vec scale = splat(F16::read(source, 0, kLanes)[0]);
    *target = to_bf16(to_float(extend_bytes(source + 2)) * scale, to_float(extend_bytes(source + 2 + kLanes)) * scale);
  }
};

// An F32's parts sum to it. An F16's are those of token_tiles.h.
template <class Element>
struct SplitWeights {
  static constexpr int kParts = kMostParts, kStepBytes = kTileDepth * Element::kBytes;

  INLINE static void stage(const char* source, Bits* target) {
    const Vec first = Element::read(source, 0, kLanes), second = Element::read(source, kLanes, kLanes);
    const Vec first_high = rounded(first), second_high = rounded(second);
    const Vec first_rest = first - first_high, second_rest = second - second_high;
    target[0] = high_halves(first_high, second_high);
    target[kTileRows] = high_halves(first_rest, second_rest);
    if constexpr (std::is_same_v<Element, F16>) {
      const Vec gain = splat(kLastPartGain);
      target[2 * kTileRows] = to_bf16(fma(first_rest, gain, first_high), fma(second_rest, gain, second_high));
    } else {
      const auto low = [](Vec x) { return x - Vec(Bits(x) & 0xffff0000); };
      target[2 * kTileRows] = to_bf16(low(first_rest), low(second_rest));
    }
  }

 private:
  INLINE static Vec rounded(Vec x) { return Vec((Bits(x) + 0x8000) & 0xffff0000); }

  INLINE static Bits high_halves(Vec first, Vec second) {
    using Halves = uint16_t __attribute__((vector_size(sizeof(Bits))));
    return Bits(shuffle(Halves(first), Halves(second), [](int lane) { return 2 * lane + 1; }));
  }
};

// Format::bf16_tiles, which `pack_weights` writes as [groups of 16 rows][steps]. It is multiplied where it lies.
struct PackedWeights {
  static constexpr int kParts = 1, kStepBytes = sizeof(TileData);
};

// Stages the columns of a row that fill no whole step.
template <class Weights>
void stage_tail(const char* row, int depth, Bits* target) {
  char padded[Weights::kStepBytes] = {};
  std::memcpy(padded, row + depth / kTileDepth * Weights::kStepBytes,
              depth % kTileDepth * Weights::kStepBytes / kTileDepth);
  Weights::stage(padded, target);
}

// The rows of a panel, from the first column of a slice of depth. Past a matrix's end its last row stands in.
struct StoredPanel {
  const char* rows[kPanelRowCount];
  int depth;
};

// Stages a panel as [steps of depth][halves][parts], one step of one row at a time, and fetches the panel after it from
// memory. It is inlined between tile instructions: in larger pieces, or behind a call, it does not overlap with them.
template <class Weights>
class Stager {
 public:
  // `ahead` is the bytes from this panel to the one after. Each `advance` takes `pace` pieces.
  INLINE Stager(const StoredPanel& panel, ptrdiff_t ahead, TileData* staged, int pace)
      : panel_(&panel),
        ahead_(ahead),
        staged_(staged),
        pace_(pace),
        steps_(panel.depth / kTileDepth),
        row_(steps_ ? 0 : kPanelRowCount) {}

  INLINE void advance() {
    for (int i = 0; i < pace_ && row_ < kPanelRowCount; ++i) stage_next();
  }

  void finish() {
    while (row_ < kPanelRowCount) stage_next();
    for (int row = 0; panel_->depth % kTileDepth && row < kPanelRowCount; ++row) {
      stage_tail<Weights>(panel_->rows[row], panel_->depth, target(row, steps_));
    }
  }

 private:
  static constexpr unsigned kStreams = 4;  // which keep more lines in flight than one, and a quarter more than 32

  INLINE Bits* target(unsigned row, unsigned step) const {
    return staged_[(step * kPanelHalves + row / kTileRows) * Weights::kParts].rows + row % kTileRows;
  }

  INLINE void stage_next() {
    const char* const later = panel_->rows[stream_ * (kPanelRowCount / kStreams) + fetched_row_] + ahead_ +
                              fetched_step_ * Weights::kStepBytes;
    UNROLL for (int line = 0; line < Weights::kStepBytes; line += kCacheLine) prefetch(later + line);
    stream_ = (stream_ + 1) % kStreams;
    if (!stream_ && ++fetched_step_ == steps_) fetched_step_ = 0, ++fetched_row_;

    Weights::stage(panel_->rows[row_] + step_ * Weights::kStepBytes, target(row_, step_));
    if (++step_ == steps_) step_ = 0, ++row_;
  }

  const StoredPanel* panel_;
  ptrdiff_t ahead_;
  TileData* staged_;
  int pace_;
  unsigned steps_, row_, step_ = 0, stream_ = 0, fetched_row_ = 0, fetched_step_ = 0;  // `steps_` counts whole ones
};

// A packed panel only has to be fetched. Each half is two streams, which keeps more lines in flight than one.
template <>
class Stager<PackedWeights> {
 public:
  INLINE Stager(const StoredPanel& panel, ptrdiff_t, TileData*, int pace)
      : halves_{panel.rows[0], panel.rows[kTileRows]},
        stream_bytes_(divide_up(panel.depth, kTileDepth) * sizeof(TileData) / 2),
        pace_(divide_up(pace, 4)) {}

  INLINE void advance() {
    for (int i = 0; i < pace_ && done_ < stream_bytes_; ++i, done_ += kCacheLine) {
      UNROLL for (const char* half : halves_) prefetch(half + done_), prefetch(half + stream_bytes_ + done_);
    }
  }

  void finish() {}

 private:
  const char* halves_[kPanelHalves];
  ptrdiff_t stream_bytes_, done_ = 0;
  int pace_;
};

}  // namespace adjudge::ISA
