// A GEMM with its epilogue, and the two kernels for it that every instruction set has.
#pragma once

#include "kernels/vector.h"
#include "runtime/context.h"

namespace adjudge {

// out = function(input W' + bias) * (input G' + gate_bias) + residual
struct Gemm {
  Weight weight, gate;
  const float *bias, *gate_bias;
  Function function;
  Matrix out, residual;
  // The input row of out's row i is input_rows[i], or without those first_input_row + i.
  const int32_t* input_rows;
  int first_input_row;
  int first_task, runs;  // `lane_gemm` fills these in

  INLINE int input_row(int row) const { return input_rows ? input_rows[row] : first_input_row + row; }
};

// Products of one format, all gated or none.
struct GemmGroup {
  Gemm* items;
  int count;
};

// A matrix whose columns are cut into `parts`, which count as further rows: all rows' first part, then their second.
struct Input {
  Matrix x;
  int parts = 1;

  INLINE const float* row(int index) const {
    return parts == 1 ? x.row(index) : x.row(index % x.rows) + index / x.rows * (x.width / parts);
  }
};

namespace ISA {

// A panel costs as much as a full one, however few its rows.
constexpr int kFewRows = kLanes == 16 ? 24 : 6;

// With rows in the lanes: the op and its siblings.
void panel_gemm(const Op& op, const Context& context);

// With weights in the lanes. Threads that finish fetch the start of their share of `upcoming`.
void lane_gemm(const Input& input, GemmGroup group, const Context& context, GemmGroup upcoming = {});

void dequantize_row(const Weight& weight, int row, int width, float* target);

}  // namespace ISA
}  // namespace adjudge
