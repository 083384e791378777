// What kernels are given, and what each instruction set provides.
#pragma once

#include <cstddef>

#include "abi.h"
#include "runtime/thread_pool.h"

namespace adjudge {

// Floats aligned to a cache line. It only grows, and growing loses the contents.
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  ~Buffer();
  float* reserve(size_t floats);  // throws std::bad_alloc

 private:
  void release();
  float* data_ = nullptr;
  size_t capacity_ = 0;
};

struct Matrix {
  float* data;  // null when the operand is absent
  ptrdiff_t stride;
  int rows, width;
  Layout layout = Layout::rows;  // `row` applies only to this one

  [[gnu::always_inline]] float* row(ptrdiff_t index) const { return data + index * stride; }
};

// Where a batch's values are.
struct Arena {
  float* parts[row_kinds];
  int rows[row_kinds], room[row_kinds];
  int few_rows;  // up to which nothing is packed

  Matrix operator[](const Value& value) const;
};

// Instructions that only products use. Each implies the one before it on its architecture.
enum class Extension { none, vnni, avx512bf16, amx, dotprod, i8mm };

struct Context {
  Extension extension;
  Arithmetic arithmetic;
  const Plan& plan;
  const Batch& batch;
  const Arena& arena;
  ThreadPool& pool;
  Buffer &scratch, &outer_scratch;  // an op's own, until it returns. The second outlasts the products that it calls
  Matrix out, x, y, z;
  int64_t* task_work = nullptr;  // [kCountedTasks], for `adjudge_count_busy`

  static constexpr int kCountedTasks = 1 << 16;

  // Notes that a GEMM's task multiplies so many rows of weights by so many tokens.
  [[gnu::always_inline]] void count_work(int task, int rows, int tokens) const {
    if (task_work && task < kCountedTasks) task_work[task] += int64_t(rows) * tokens;
  }
};

struct Kernels {
  int few_rows;  // up to this many, products hold weights in the lanes, and past it rows
  int (*run)(const Op& op, const Context& context);  // returns how many ops it ran, which is more for siblings
  float (*read)(const char* memory, size_t bytes);   // as fast as it can. The result only keeps the loads alive
  double (*multiply_adds)(int rounds);   // keeps the vector units busy, and returns how many operations that took
  double (*multiply_tiles)(int rounds);  // the same for AMX. This and the next are null in sets without it
  void (*pack_weights)(const Weight& weight, int rows, int depth, ThreadPool& pool, char* target);
};

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  Extension extension;
};

// The index-th of those that this machine can run, slowest first, or null.
const InstructionSet* supported_set(int index);

}  // namespace adjudge
