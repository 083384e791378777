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

// The tiles of sums take turns. A slice has a multiple of this many products, as it has that many vectors.
constexpr int kTurns = 4;
static_assert(kMostVectors % kTurns == 0);

// The products of a slice, in the order in which they are added: by vector of rows, and then by group.
template <class Levels>
class Pipeline {
 public:
  INLINE Pipeline(const Vec* staged, const char* tokens, int groups)
      : staged_(staged), tokens_(tokens), groups_(groups) {}

  // Starts the next product in one tile, and stores the one from two turns ago. Past the end it repeats the last.
  template <int kTurn>
  INLINE void turn(Dots& dots) {
    constexpr int kTokens = kTokenTile + kTurn % 2, kWeights = kWeightTile + kTurn % 2;
    zero_tile<kTurn>();
    load_tile<kTokens>(tokens_ + group_ * sizeof(Token), kTokenBytes);
    load_tile<kWeights>(staged_group<Levels>(staged_, min(vector_, kMostVectors - 1), group_).levels, sizeof(Bits));
    multiply_byte_tiles<kTurn, kTokens, kWeights>();
    store_tile<(kTurn + 2) % kTurns>(dots, sizeof(Bits));
    if (++group_ == groups_) group_ = 0, ++vector_;
  }

 private:
  const Vec* staged_;
  const char* tokens_;
  int groups_, vector_ = 0, group_ = 0;
};

// A vector's sums stay in registers for the whole slice. The tiles run four products ahead of them.
template <class Levels>
void multiply(const Vec* staged, const char* const* tokens, int count, int depth, Vec* sums, bool first) {
  const Adjacent<kTokenBytes> adjacent(tokens, count);
  const int groups = depth / kGroupSize;
  Pipeline<Levels> pipeline(staged, adjacent.first, groups);
  Dots dots[kTurns];
  for_constants<kTurns>([&]<int kTurn>() { pipeline.template turn<kTurn>(dots[(kTurn + 2) % kTurns]); });
  Vec held_sums[kTileRows] = {};
  for (int vector = 0, group = 0; vector < kMostVectors;) {
    for_constants<kTurns>([&]<int kTurn>() __attribute__((always_inline)) {
      pipeline.template turn<kTurn>(dots[(kTurn + 2) % kTurns]);
      if (group == 0) {
        UNROLL for (int t = 0; t < kTileRows; ++t) held_sums[t] = first ? Vec{} : sums[t * kMostVectors + vector];
      }
      Vec factors[1 + Levels::kHasOffset];
      UNROLL for (int i = 0; i <= Levels::kHasOffset; ++i) factors[i] =
          staged_group<Levels>(staged, vector, group).factors[i];
      UNROLL for (int t = 0; t < kTileRows; ++t) {
        const Token& token = reinterpret_cast<const Token*>(adjacent.first + t * kTokenBytes)[group];
        add_scaled(held_sums[t], dots[kTurn][t] + token.start, token, factors);
      }
      if (++group < groups) return;
      UNROLL for (int t = 0; t < kTileRows; ++t) {
        if (t < count) sums[t * kMostVectors + vector] = held_sums[t];
      }
      group = 0, ++vector;
    });
  }
}

template <class Levels>
constexpr MatrixUnit kUnit{acquire_tiles<kGroupSize>, multiply<Levels>, release_tiles};

}  // namespace

Method amx_integer_method(Format format) {
  Method method = integer_method(format);
  with_block(format, [&]<class Block>() {
    using Levels = typename Block::Levels;
    if constexpr (Levels::kSize == kGroupSize) method.many = {kMostVectors, kTileRows, {}, &kUnit<Levels>};
  });
  return method;
}

}  // namespace adjudge::ISA
