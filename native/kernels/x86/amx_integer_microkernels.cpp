// Integer products on AMX. A staged group is already a tile of weights, and sixteen rounded tokens one of activations.
//
// Each group has its own scales, so its dot products leave the tiles at once, and the vector units set the pace: three
// instructions for each token and vector of rows, against ten with VNNI. That is under half the rate of bf16 tiles, but
// it keeps the bits of VNNI, which takes groups of 16 and the few tokens of a decode step.
#include "kernels/blocks.h"
#include "kernels/rounded.h"
#include "kernels/x86/matrix.h"

namespace adjudge::ISA {
namespace {

constexpr int kGroupSize = 32, kTokenBytes = kRoundedBytes<kGroupSize>;
using Token = Rounded<kGroupSize>;
using Dots = Bits[kTileRows];

constexpr int kTurns = 4;  // the tiles of sums take turns

// Levels become signed, so that a dot product needs no correction for the format's zero.
template <class Block>
void stage_signed(Rows rows, int depth, Vec* staged) {
  using Bytes = uint8_t __attribute__((vector_size(sizeof(Bits))));
  stage_levels<Block>(rows, depth, staged);
  auto* const groups = reinterpret_cast<typename Block::Levels*>(staged);
  for (int group = 0; Block::kZero && group < depth / kGroupSize; ++group) {
    UNROLL for (Bits& quad : groups[group].levels) quad = Bits(Bytes(quad) - uint8_t(Block::kZero));
  }
}

// Starts a group's product in one tile, and stores the one from two turns ago.
template <int kTurn>
INLINE void take_turn(const char* tokens, const void* levels, Dots* dots) {
  constexpr int kTokens = kTokenTile + kTurn % 2, kWeights = kWeightTile + kTurn % 2, kEarlier = (kTurn + 2) % kTurns;
  zero_tile<kTurn>();
  load_tile<kTokens>(tokens, kTokenBytes);
  load_tile<kWeights>(levels, sizeof(Bits));
  multiply_byte_tiles<kTurn, kTokens, kWeights>();
  store_tile<kEarlier>(dots[kEarlier], sizeof(Bits));
}

// A vector's sums stay in registers for the whole slice, and the tiles run kTurns groups ahead of them. Groups past
// the depth are multiplied too, so that every vector takes whole rounds of turns, but they are not added.
template <class Levels>
void multiply(const Vec* staged, const char* const* tokens, int count, int depth, Vec* sums, bool first) {
  const Adjacent<kTokenBytes> adjacent(tokens, count);
  const char *const own = adjacent.first, *upcoming = own + kTileRows * kTokenBytes;
  const int groups = depth / kGroupSize, turns = round_up(groups, kTurns);
  Dots dots[kTurns];
  for_constants<kTurns>([&]<int kTurn>() {
    take_turn<kTurn>(own + kTurn * sizeof(Token), &staged_group<Levels>(staged, 0, kTurn), dots);
  });
  for (int vector = 0; vector < kMostVectors; ++vector) {
    Vec held_sums[kTileRows];
    UNROLL for (int t = 0; t < kTileRows; ++t) held_sums[t] = first ? Vec{} : sums[t * kMostVectors + vector];
    for (int group = 0; group < turns; group += kTurns) {
      const int next_group = group + kTurns < turns ? group + kTurns : 0;
      const Levels* const next =
          &staged_group<Levels>(staged, next_group ? vector : (vector + 1) % kMostVectors, next_group);
      const Levels* const weights = &staged_group<Levels>(staged, vector, group);
      const char *const next_tokens = own + next_group * sizeof(Token), *const group_tokens =
                                                                            own + group * sizeof(Token);
      for_constants<kTurns>([&]<int kTurn>() __attribute__((always_inline)) {
        take_turn<kTurn>(next_tokens + kTurn * sizeof(Token), next + kTurn, dots);
        UNROLL for (int line = 0; line < 3; ++line, upcoming += kCacheLine) __builtin_prefetch(upcoming);
        if (group + kTurn >= groups) [[unlikely]]
          return;
        const Vec scales = weights[kTurn].factors[0], offsets = weights[kTurn].factors[Levels::kHasOffset];
        UNROLL for (int t = 0; t < kTileRows; ++t) {
          const Token& token = reinterpret_cast<const Token*>(group_tokens + t * kTokenBytes)[kTurn];
          held_sums[t] = fma(to_float(dots[kTurn][t]) * token.scale, scales, held_sums[t]);
          if constexpr (Levels::kHasOffset) held_sums[t] = fma(splat(token.sum), offsets, held_sums[t]);
        }
      });
    }
    UNROLL for (int t = 0; t < kTileRows; ++t) {
      if (t < count) sums[t * kMostVectors + vector] = held_sums[t];
    }
  }
}

template <class Block>
constexpr MatrixUnit kUnit{stage_signed<Block>, acquire_tiles<kGroupSize>, multiply<typename Block::Levels>,
                           release_tiles};

}  // namespace

Microkernels amx_integer_microkernels(Format format) {
  Microkernels kernels = integer_microkernels(format);
  with_block(format, [&]<class Block>() {
    using Levels = typename Block::Levels;
    if constexpr (Levels::kSize == kGroupSize) kernels.many = {kMostVectors, kTileRows, {}, &kUnit<Block>};
  });
  return kernels;
}

}  // namespace adjudge::ISA
