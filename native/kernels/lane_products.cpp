// Products with the weights in the lanes: any format, any number of tokens, and many matrices in one round of tasks.
//
// A task is a block of output columns for a run of tokens. While it computes, it fetches the next task's weights.
#include "kernels/formats.h"
#include "kernels/functions.h"
#include "kernels/method.h"
#include "kernels/products.h"
#include "kernels/x86/tile_ops.h"

namespace adjudge {

// The kernels that take over integer products where a processor has this set but not its dot products of bytes.
#ifdef WITHOUT_DOTS
namespace WITHOUT_DOTS {
void lane_products(const Input& input, Products products, const Context& context, Products upcoming);
}
#endif

namespace ISA {
namespace {

constexpr int kFewTokens = 12;
// A run's activations stay in the L2 cache, within these bounds. Shorter runs stage each weight more often.
constexpr int kRunBytes = kLanes == 16 ? 640 << 10 : 288 << 10, kLeastRunTokens = 96, kMostRunTokens = 288;
constexpr int kValuesPerTask = 8192;  // of activations to prepare

// Up to kLanes rows of a matrix.
struct Source {
  const Weight* weight;
  int row, rows;

  INLINE Rows at(ptrdiff_t offset) const { return {row_of(*weight, row) + offset, weight->row_bytes}; }
};

// Writes the columns [start, start + depth), rounded up to whole blocks.
void stage(const Method& method, Stage write, const Source& source, int start, int depth, Vec* staged) {
  const auto bytes = [&](int values) { return ptrdiff_t(values) * method.block_bytes / method.block_values; };
  const Weight& weight = *source.weight;
  const Rows rows = source.at(bytes(start));
  if (source.rows == kLanes && depth % method.block_values == 0) [[likely]] {
    write(rows, depth, staged);
  } else {
    char padded[kLanes * kMostSliceDepth * sizeof(float)];
    const ptrdiff_t stride = bytes(round_up(depth, method.block_values));
    std::memset(padded, 0, kLanes * stride);
    for (int i = 0; i < source.rows; ++i) std::memcpy(padded + i * stride, rows.first + i * rows.stride, bytes(depth));
    write({padded, stride}, depth, staged);
  }
  for (int k = 0; weight.scales && k < depth;) {
    const int tile = (start + k) / weight.tile_columns, row = weight.first_row + source.row;
    const auto scale = [&](int i) {
      return weight.scales[ptrdiff_t((row + i) / weight.tile_rows) * weight.scales_per_row + tile];
    };
    Vec scales = splat(scale(0));
    for (int i = weight.tile_rows - row % weight.tile_rows; i < source.rows; ++i) scales[i] = scale(i);
    for (const int end = min(depth, (tile + 1) * weight.tile_columns - start); k < end; ++k) staged[k] *= scales;
  }
}

INLINE int slice_depth_of(const Method& method, int depth) {
  return method.slice_depth ? method.slice_depth : even_slice_depth(depth);
}

struct Task {
  const Product* product;
  int column, first_token, tokens;
  Source sources[kMostVectors];  // those of a gate follow the others. Past the last column they have no rows
};

// Cuts products into tasks: by product, then run, then block, so that a thread keeps to the same tokens.
class Schedule {
 public:
  Schedule(Products products, int vectors, int run_tokens) : products_(products), vectors_(vectors) {
    for (Product* product = products.items; product < products.items + products.count; ++product) {
      product->first_task = tasks;
      product->runs = divide_up(product->out.rows, run_tokens);
      tasks += product->runs * blocks(*product);
    }
  }

  Task operator[](int index) const {
    const Product* product = products_.items;
    for (int count = products_.count; count > 1; count -= count / 2) {
      if (product[count / 2].first_task <= index) product += count / 2;
    }
    const int run = (index - product->first_task) / blocks(*product),
              block = (index - product->first_task) % blocks(*product);
    const auto run_start = [&](int64_t i) { return int(i * product->out.rows / product->runs); };
    const int columns = own_vectors(*product) * kLanes;
    Task task{product, block * columns, run_start(run), run_start(run + 1) - run_start(run), {}};
    for (int v = 0; v < vectors_; ++v) {
      const bool gate = v * kLanes >= columns;
      const int row = task.column + v * kLanes - gate * columns, rows = min(kLanes, product->out.width - row);
      task.sources[v] = {gate ? &product->gate : &product->weight, rows > 0 ? row : 0, max(rows, 0)};
    }
    return task;
  }

  INLINE int own_vectors(const Product& product) const { return product.gate.data ? vectors_ / 2 : vectors_; }

  int tasks = 0;

 private:
  INLINE int blocks(const Product& product) const {
    return divide_up(product.out.width, own_vectors(product) * kLanes);
  }

  Products products_;
  int vectors_;
};

// Fetches a task's weights, a few lines at each of `steps` calls.
class Fetcher {
 public:
  Fetcher(const Task& task, int vectors, int steps) : vectors_(task.product ? vectors : 0) {
    const ptrdiff_t row_bytes = task.product ? task.product->weight.row_bytes : 0;
    for (int v = 0; v < vectors_; ++v) ahead_[v] = {task.sources[v].at(0).first, row_bytes};
    left_ = divide_up(kLanes * row_bytes, kBytes);
    pace_ = divide_up(left_, steps);
  }

  INLINE void step() {
    for (int i = 0; i < pace_ && left_ > 0; ++i, --left_) {
      for (int v = 0; v < vectors_; ++v) ahead_[v].fetch<kBytes>();
    }
  }

 private:
  static constexpr int kStreams = 2, kBytes = kStreams * kCacheLine;
  Ahead<kStreams> ahead_[kMostVectors];
  int vectors_, left_, pace_;
};

struct Workspace {
  Vec staged[kMostVectors * kStagedVecs];
  Vec sums[(kMostRunTokens + kMostUnitTokens) * kMostVectors];
  const char* tokens[kMostRunTokens];
};

class Round {
 public:
  Round(const Method& method, const Input& input, Products products, const Context& context, Products upcoming)
      : method_(method),
        input_(input),
        context_(context),
        pool_(context.pool),
        depth_(input.x.width / input.parts),
        slice_depth_(slice_depth_of(method, depth_)),
        slices_(divide_up(depth_, slice_depth_)),
        tiles_(mean_rows(products) > kFewTokens ? method.many : method.few),
        schedule_(products, tiles_.vectors, run_tokens(products)),
        upcoming_(upcoming, tiles_.vectors, kMostRunTokens) {
    const ptrdiff_t rows = ptrdiff_t(input.x.rows) * input.parts;
    slice_stride_ = method.prepare ? rows * method.prepared_bytes : slice_depth_ * sizeof(float);
    const size_t bytes = pool_.size() * sizeof(Workspace) + (method.prepare ? slices_ * slice_stride_ : 0) +
                         (tiles_.unit ? kMostUnitTokens * method.prepared_bytes : 0);
    workspaces_ = reinterpret_cast<Workspace*>(context.scratch.reserve(bytes / sizeof(float)));
    prepared_ = reinterpret_cast<char*>(workspaces_ + pool_.size());
  }

  void run() const {
    if (method_.prepare) {
      const int rows = input_.x.rows * input_.parts, step = max(1, kValuesPerTask / depth_);
      pool_.for_each(divide_up(rows, step), [&](int task, int) {
        for (ptrdiff_t row = task * step; row < min(rows, (task + 1) * step); ++row) {
          method_.prepare(input_.row(row), input_.row(min(row + 1, rows - 1)), depth_,
                          prepared_ + row * method_.prepared_bytes, slice_stride_);
        }
      });
    }
    pool_.for_each(schedule_.tasks, [&](int index, int thread) {
      const Task task = schedule_[index];
      for (int v = 0; v < tiles_.vectors; ++v) context_.count_work(index, task.sources[v].rows, task.tokens);
      if (tiles_.unit) tiles_.unit->acquire();
      compute(task, after(index, thread), workspaces_[thread]);
      if (tiles_.unit) tiles_.unit->release();
      finish(task, workspaces_[thread].sums);
    });
  }

 private:
  static int mean_rows(Products products) {
    int64_t total = 0;
    for (int i = 0; i < products.count; ++i) total += products.items[i].out.rows;
    return total / products.count;
  }

  // Short enough for the cache, and to keep every thread busy.
  int run_tokens(Products products) const {
    const int token_bytes = method_.prepare ? slices_ * method_.prepared_bytes : depth_ * sizeof(float);
    const int blocks = Schedule(products, tiles_.vectors, INT32_MAX / 2).tasks;
    const int run_bytes = tiles_.unit ? 2 * kRunBytes : kRunBytes;  // processors with AMX have 2 MiB of L2 cache
    const int cached = max(kLeastRunTokens, min(run_bytes / token_bytes, kMostRunTokens));
    const int rows = max(1, mean_rows(products)), threads = pool_.size(), least_runs = divide_up(rows, cached);
    if (blocks * least_runs >= 8 * threads) return cached;
    // Each run stages the weights again, so a further one must shorten the round by a tenth.
    int best = cached, shortest = INT32_MAX / 10;
    for (int runs = least_runs; runs <= max(least_runs, rows / kFewTokens); ++runs) {
      const int span = divide_up(blocks * runs, threads) * divide_up(rows, runs);
      if (10 * span < 9 * shortest) shortest = span, best = runs == least_runs ? cached : divide_up(rows, runs);
    }
    return best;
  }

  // What the thread is likely to do next, or a task without a product.
  Task after(int index, int thread) const {
    if (index + 1 < pool_.first_task(thread + 1, schedule_.tasks)) return schedule_[index + 1];
    const int first = pool_.first_task(thread, upcoming_.tasks);
    return first < upcoming_.tasks ? upcoming_[first] : Task{};
  }

  void compute(const Task& task, const Task& next, Workspace& workspace) const {
    const Product& product = *task.product;
    for (int t = 0, i = task.first_token; t < task.tokens; ++t, ++i) {
      const ptrdiff_t row = product.input_row(i);
      workspace.tokens[t] =
          method_.prepare ? prepared_ + row * method_.prepared_bytes : reinterpret_cast<const char*>(input_.row(row));
    }
    const Source* const sources = task.sources;
    const bool whole = sources[1].rows == kLanes && depth_ % method_.block_values == 0;
    const bool unscaled = !product.weight.scales && !product.gate.scales;
    if (task.tokens == 1 && tiles_.vectors == kFewVectors && method_.lone && whole && unscaled) {
      const Source* const ahead = next.product ? next.sources : sources;
      return method_.lone({{sources[0].at(0), sources[1].at(0)},
                           {ahead[0].at(0).first, ahead[1].at(0).first},
                           workspace.tokens[0],
                           slice_stride_,
                           depth_,
                           slice_depth_},
                          workspace.sums);
    }
    // Tiles differ by at most a token.
    const int tiles = divide_up(task.tokens, tiles_.tokens), least = task.tokens / tiles, larger = task.tokens % tiles;
    Fetcher fetcher(next, tiles_.vectors, slices_ * (tiles + tiles_.vectors));
    for (int start = 0; start < depth_; start += slice_depth_) {
      const int depth = min(slice_depth_, depth_ - start);
      for (int v = 0; v < tiles_.vectors; ++v) {
        fetcher.step();
        stage(method_, tiles_.unit ? tiles_.unit->stage : method_.stage, sources[v], start, depth,
              workspace.staged + v * kStagedVecs);
      }
      for (int tile = 0, token = 0; tile < tiles; ++tile) {
        const int count = least + (tile < larger);
        fetcher.step();
        Vec* const sums = workspace.sums + token * tiles_.vectors;
        if (tiles_.unit) {
          tiles_.unit->multiply(workspace.staged, workspace.tokens + token, count, depth, sums, start == 0);
        } else {
          tiles_.by_tokens[count - 1](workspace.staged, workspace.tokens + token, depth, sums, start == 0);
        }
        token += count;
      }
      for (int t = 0; start + depth < depth_ && t < task.tokens; ++t) workspace.tokens[t] += slice_stride_;
    }
  }

  void finish(const Task& task, const Vec* sums) const {
    constexpr int kAhead = 8;  // tokens: their rows are far apart, which the processor does not foresee
    const Product& product = *task.product;
    const Matrix out = product.out, residual = product.residual;
    const int vectors = schedule_.own_vectors(product), columns = min(vectors * kLanes, out.width - task.column);
    for (int row = task.first_token; row < task.first_token + task.tokens; ++row, sums += tiles_.vectors) {
      for_vectors(columns, [&](int i, int n) __attribute__((always_inline)) {
        const int column = task.column + i;
        const auto biased = [&](Vec sum, const float* bias) { return bias ? sum + load(bias + column, n) : sum; };
        Vec value = activate(product.function, biased(sums[i / kLanes], product.bias));
        if (product.gate.data) value *= biased(sums[vectors + i / kLanes], product.gate_bias);
        if (residual.data) value += load(residual.row(row) + column, n);
        store(out.row(row) + column, value, n);
        if (row + kAhead < out.rows) {
          prefetch(out.row(row + kAhead) + column);
          if (residual.data) prefetch(residual.row(row + kAhead) + column);
        }
      });
    }
  }

  const Method& method_;
  const Input& input_;
  const Context& context_;
  ThreadPool& pool_;
  const int depth_, slice_depth_, slices_;
  const Tiles& tiles_;
  const Schedule schedule_, upcoming_;
  ptrdiff_t slice_stride_;  // between the slices of a token, in bytes
  Workspace* workspaces_;
  char* prepared_;  // [slices][rows][prepared_bytes]
};

Method method_for(Format format, bool integer, [[maybe_unused]] const Context& context) {
#if defined(ISA_AVX512) && defined(HAS_AMX)
  if (integer && context.extension == Extension::amx) return amx_integer_method(format);
  if (context.arithmetic >= Arithmetic::bf16) return bf16_method(format, context.arithmetic == Arithmetic::compensated);
#elif defined(ISA_NEON) && defined(HAS_I8MM)
  if (integer && context.extension == Extension::i8mm) return i8mm_method(format);
#endif
  return integer ? integer_method(format) : float_method(format);
}

}  // namespace

void lane_products(const Input& input, Products products, const Context& context, Products upcoming) {
  const Format format = products.items[0].weight.format;
  const bool integer = context.arithmetic == Arithmetic::integer && format >= Format::q4_0;
  if constexpr (kHasTiles) {
    if (context.arithmetic >= Arithmetic::bf16 && context.extension == Extension::amx)
      return tile_gemm(input, products, context);
  }
#ifdef WITHOUT_DOTS
  if (integer && context.extension == Extension::none)
    return WITHOUT_DOTS::lane_products(input, products, context, upcoming);
#endif
  const Method method = method_for(format, integer, context);
  Round(method, input, products, context, upcoming).run();
}

void decode_row(const Weight& weight, int row, int width, float* target) {
  const Method& method = float_method(weight.format);
  Weight repeated = weight;  // in every lane
  repeated.data = row_of(weight, row);
  repeated.row_bytes = 0;
  repeated.first_row += row;
  Vec staged[kMostSliceDepth];
  for (int start = 0; start < width; start += kMostSliceDepth) {
    const int depth = min(kMostSliceDepth, width - start);
    stage(method, method.stage, {&repeated, 0, weight.scales ? 1 : kLanes}, start, depth, staged);
    for (int k = 0; k < depth; ++k) target[start + k] = staged[k][0];
  }
}

}  // namespace ISA
}  // namespace adjudge
