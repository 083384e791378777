// The C interface of the CPU kernels. src/adjudge/backends/cpu/abi.py mirrors it, field for field.
// The caller has checked every shape and index: nothing here checks them again.
#pragma once

#include <cstdint>

#ifdef _WIN32
#define ADJUDGE_EXPORT extern "C" __declspec(dllexport)
#else
#define ADJUDGE_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace adjudge {

// clang-format off
enum class OpCode : int32_t {
  embed, gather_rows, mean_rows, linear, norm, add, mul, activation, rope, attention,
  head_linear, gather_columns, cached_attention, causal_conv, gated_delta, route, experts
};
enum class Function : int32_t { none, gelu, gelu_tanh, relu, silu, tanh, sigmoid };
enum class Format : int32_t {
  f32, f16, bf16,  // the plain formats
  f8_e4m3, f8_e5m2,
  q4_0, q4_1, q5_0, q5_1, q8_0, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs, mxfp4,
  iq3_s, iq3_xxs, iq2_s, iq2_xs, iq2_xxs, iq1_s, iq1_m,  // these have a codebook
  bf16_tiles  // what `adjudge_pack` writes
};
// clang-format on
enum RowKind : int32_t { token_rows, selected_rows, row_kinds };

// How a buffer is held. src/adjudge/backends/cpu/layouts.py says which ops may read and write each.
enum class Layout : int32_t {
  rows,
  panels,      // of kernels/panel.h, or rows if there are few
  vectors,     // [tiles of 16 rows][width][16], on `amx` like the next two
  bf16_tiles,  // of kernels/x86/token_tiles.h, in one part
  split_tiles  // in three
};

// A matrix in the arena. With room for n rows of its kind, its buffer starts offset * n floats into their part.
struct Value {
  int64_t offset;
  int32_t column, width, stride;  // a width of 0 means that the operand is absent
  RowKind kind;
  Layout layout;
};

// A matrix as its file stores it, [out, in]. It may sit at any address.
struct Weight {
  const char* data;  // null when absent
  int64_t row_bytes;
  const float* scales;  // or null. Weight [i, j] is times scales[(first_row + i) / tile_rows][j / tile_columns]
  int32_t scales_per_row, first_row, tile_rows, tile_columns;
  Format format;
  const int8_t* codebook;  // [entries][4 or 8], or null if the format has none
};

// How an op multiplies. Formats that are not named stay with float32.
enum class Arithmetic : int32_t {
  float32,
  integer,     // quantized formats, with activations that are rounded to bytes
  bf16,        // both sides rounded: plain formats, attention, and Q8_0 on `amx`. Needs `avx512bf16` or `amx`
  compensated  // plain formats, with both sides cut into bf16 parts. Needs the same
};

constexpr int kMostSiblings = 4;

// src/adjudge/plan/ops.py says what each setting means.
struct Op {
  OpCode code;
  Function function;
  Arithmetic arithmetic;
  Value out, x, y, z;  // the operands in their order. A linear op's y is the residual
  Weight weight, gate;
  const Weight* experts;                  // [count][gate, up, down]
  const float *scale, *bias, *gate_bias;  // or null. causal_conv: scale is [taps][channels]. gated_delta: the rates
  const int32_t* runs;                    // gather_columns: [count][first source column, length], each in x or in y
  int64_t cache_offset;                   // of this op's part of a page or a slot, in values
  float scalar;                           // norm: epsilon. Otherwise a factor
  int32_t input;                          // embed: which of the batch's inputs
  int32_t count;      // of experts, runs, taps, rotated components or a head_linear's heads; gated_delta: key heads
  int32_t head_size;  // experts: the inner width
  int32_t window;     // negative for none
  int32_t groups, kept_groups;
  // How many ops, from this one on, run together: linear ops that share x and a format and have no residual, or a rope
  // op and the attention that alone reads it. At least 1.
  int32_t siblings;
  int32_t causal, grouped, centered, interleaved, tiled, normalized;
};

constexpr int kPageTokens = 16;

// A decoder's memory, which the caller holds. What is in a page or a slot is the kernels' own business.
struct Cache {
  char* pages;
  float* slots;
  int64_t page_values, slot_floats;
  Format format;  // of the pages: f32 or f16
};

struct Plan {
  const Op* ops;
  const Value* outputs;
  int32_t op_count, output_count;
  int64_t floats_per_row[row_kinds];
  Cache cache;
};

struct Batch {
  const int32_t* const* inputs;         // [inputs][tokens]
  const int32_t *positions, *groups;    // [tokens]; groups may be null if no op is grouped
  const int32_t* selected;              // [selected rows]: the token of each
  const int32_t* offsets[row_kinds];    // [sequences + 1]
  const int32_t *block_tables, *slots;  // a decoder's: [sequences][pages_per_sequence] and [sequences]
  int32_t sequences, pages_per_sequence;

  int32_t rows(RowKind kind) const { return offsets[kind][sequences]; }
};

struct Session;  // kernels, threads and working memory, for one caller at a time

}  // namespace adjudge

// The instruction sets that this machine can run, slowest first. Null past the last.
ADJUDGE_EXPORT const char* adjudge_isa_name(int32_t index);

// Null if the threads cannot be started.
ADJUDGE_EXPORT adjudge::Session* adjudge_open(int32_t isa_index, int32_t threads);
ADJUDGE_EXPORT void adjudge_close(adjudge::Session* session);

// Writes each output, densely, to outputs[i]. Adds each op's time to op_seconds[i] unless that is null.
// Returns 0, or 1 when memory ran out.
ADJUDGE_EXPORT int32_t adjudge_run(adjudge::Session* session, const adjudge::Plan* plan, const adjudge::Batch* batch,
                                   float* const* outputs, double* op_seconds);

// Runs the plan, and sets op_busy[i] to the share of a GEMM for which the threads have work, counted in products and
// not timed, so that it holds on fewer cores than threads. It is 0 for other ops. Returns as `adjudge_run` does.
ADJUDGE_EXPORT int32_t adjudge_count_busy(adjudge::Session* session, const adjudge::Plan* plan,
                                          const adjudge::Batch* batch, double* op_busy);

// On `amx`: rounds a plain or Q8_0 matrix to bf16, in tiles of 16 rows by 32 columns. `target` is aligned to 64 bytes.
ADJUDGE_EXPORT void adjudge_pack(adjudge::Session* session, const adjudge::Weight* weight, int32_t rows, int32_t depth,
                                 char* target);

// Bytes a second, over all of the session's threads, of one pass over memory.
ADJUDGE_EXPORT double adjudge_read_speed(adjudge::Session* session, const char* memory, int64_t bytes);

// Floating-point operations a second, over all of the session's threads, of multiply-adds that touch no memory.
// They are float32, or with `tiles`, which needs `amx`, bf16.
ADJUDGE_EXPORT double adjudge_peak_flops(adjudge::Session* session, int32_t tiles);
