// The kernels of AMX, and those that read or write its layouts. Other kernels hand over to them.
#pragma once

#include "kernels/gemm.h"

namespace adjudge::ISA {

#if defined(ISA_AVX512) && defined(HAS_AMX) && !defined(ISA_AVX512BW)
constexpr bool kHasTiles = true;
#else
constexpr bool kHasTiles = false;  // so that nothing below is called, or defined
#endif

void tile_gemm(const Input& input, GemmGroup group, const Context& context);  // in `bf16` or `compensated`
void tile_norm(const Op& op, const Context& context);                         // over whole rows
void pack_weights(const Weight& weight, int rows, int depth, ThreadPool& pool, char* target);
double multiply_tiles(int rounds);

// features[k] gets column + k of up to 16 rows of a matrix of vectors, from any row. Other lanes become zero.
void read_vectors(const Matrix& matrix, int row, int rows, int column, int width, Vec* features);

// The inverse, to a matrix of tiles. The columns are whole steps of depth, and no other row is touched.
void write_tiles(const Vec* features, int width, const Matrix& matrix, int row, int rows, int column);

}  // namespace adjudge::ISA
