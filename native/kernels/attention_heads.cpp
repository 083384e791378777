// Reading and writing one head of attention, in whichever layouts its operands have.
#include "kernels/attention.h"
#include "kernels/panel.h"
#include "kernels/rope.h"
#include "kernels/x86/tile_ops.h"

namespace adjudge::ISA {

void AttentionTask::read_lanes(const Matrix& matrix, int row, int rows, Vec* features) const {
  if constexpr (kHasTiles) {
    if (matrix.layout == Layout::vectors) {
      read_vectors(matrix, row, rows, column, op.head_size, features);
      if (!rotation.op || &matrix == &context.z) return;
      Vec* const angles = reinterpret_cast<Vec*>(scratch);
      read_vectors(rotation.angles, row, rows, 0, rotation.op->count, angles);
      const int half = rotation.op->count / 2, step = rotation.op->interleaved ? 2 : 1;
      for (int i = 0; i < half; ++i) {
        Vec &first = features[i * step], &second = features[step == 2 ? 2 * i + 1 : half + i];
        const Vec u = first, v = second, cos = angles[i], sin = angles[half + i];
        first = u * cos - v * sin;
        second = v * cos + u * sin;
      }
      return;
    }
  }
  read_rows(matrix, row, rows, scratch);
  pack_vector(scratch, padded_size(op), rows, op.head_size, reinterpret_cast<float*>(features), kLanes);
}

void AttentionTask::read_rows(const Matrix& matrix, int row, int rows, float* target) const {
  constexpr int kAhead = 8;  // rows, which are too far apart for the processor to foresee
  const int size = op.head_size, stride = padded_size(op);
  if (kHasTiles && matrix.layout == Layout::vectors) {
    Vec* const features = reinterpret_cast<Vec*>(scratch) + stride;
    read_lanes(matrix, row, rows, features);
    return unpack_vector([&](int k) { return features[k]; }, rows, size, target, stride);
  }
  for (const int end = row + rows; row < end; ++row, target += stride) {
    const float* const source = matrix.row(row) + column;
    for (int i = 0; i < size; i += kLineFloats) prefetch(source + kAhead * matrix.stride + i);
    if (rotation.op && &matrix != &context.z) {
      rotate(*rotation.op, context.batch.positions[row], source, size, target);
    } else {
      for_vectors(size, [&](int i, int n) { store(target + i, load(source + i, n), n); });
    }
  }
}

void AttentionTask::write_lanes(const Vec* features, int row, int rows) const {
  const Matrix& out = context.out;
  if constexpr (kHasTiles) {
    if (out.layout != Layout::rows) return write_tiles(features, op.head_size, out, row, rows, column);
  }
  unpack_vector([&](int k) { return features[k]; }, rows, op.head_size, out.row(row) + column, out.stride);
}

}  // namespace adjudge::ISA
