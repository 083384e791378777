// One instruction set's entry points.
#include "kernels/gemm.h"
#include "kernels/ops.h"
#include "kernels/vector.h"
#include "kernels/x86/tile_ops.h"

namespace adjudge::ISA {
namespace {

void dispatch(const Op& op, const Context& context) {
  switch (op.code) {
    case OpCode::embed:
      return embed(op, context);
    case OpCode::gather_rows:
      return gather_rows(context);
    case OpCode::mean_rows:
      return mean_rows(context);
    case OpCode::linear:
      return linear(op, context);
    case OpCode::norm:
      return norm(op, context);
    case OpCode::add:
    case OpCode::mul:
    case OpCode::activation:
      return elementwise(op, context);
    case OpCode::rope:
      return op.siblings > 1 ? rope_attention(op, context) : rope(op, context);
    case OpCode::attention:
      return attention(op, context);
    case OpCode::head_linear:
      return head_linear(op, context);
    case OpCode::gather_columns:
      return gather_columns(op, context);
    case OpCode::cached_attention:
      return cached_attention(op, context);
    case OpCode::causal_conv:
      return causal_conv(op, context);
    case OpCode::gated_delta:
      return gated_delta(op, context);
    case OpCode::route:
      return route(op, context);
    case OpCode::experts:
      return experts(op, context);
  }
}

int run(const Op& op, const Context& context) {
  // A batch may select no rows, and its keys still go to the cache.
  if (context.out.rows || op.code == OpCode::cached_attention) dispatch(op, context);
  return op.siblings;
}

float read(const char* memory, size_t bytes) {
  constexpr int kStreams = 8;  // a core keeps more lines in flight for several streams than for one
  const size_t stream_bytes = bytes / kStreams;
  Bits seen[kStreams] = {};
  for (const char* line = memory; line < memory + stream_bytes; line += kCacheLine) {
    UNROLL for (int i = 0; i < kStreams; ++i) {
      prefetch(line + i * stream_bytes + 2048);
      seen[i] |= load<Bits>(line + i * stream_bytes);
    }
  }
  UNROLL for (int i = 1; i < kStreams; ++i) seen[0] |= seen[i];
  return Vec(seen[0])[0];
}

double multiply_adds(int rounds) {
  constexpr int kChains = kTileSums;  // as many as the GEMM keeps in flight
  volatile float opaque = 0.5f;
  const Vec half = splat(opaque);
  Vec chains[kChains];
  UNROLL for (int i = 0; i < kChains; ++i) chains[i] = half + float(i);
  for (int round = 0; round < rounds; ++round) {
    UNROLL for (int i = 0; i < kChains; ++i) chains[i] = fma(chains[i], half, half);
  }
  UNROLL for (int i = 0; i < kChains; ++i) opaque = sum(chains[i]);
  return 2.0 * kLanes * kChains * rounds;
}

}  // namespace

extern const Kernels kernels{
    kFewRows, run, read, multiply_adds, kHasTiles ? multiply_tiles : nullptr, kHasTiles ? pack_weights : nullptr};

}  // namespace adjudge::ISA
