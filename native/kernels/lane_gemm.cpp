// GEMM with the weights in the lanes: any format, any number of tokens, and many matrices in one round of tasks.
//
// A task is a block of output columns for a run of tokens. While it computes, it fetches the next task's weights.
#include "kernels/formats.h"
#include "kernels/functions.h"
#include "kernels/gemm.h"
#include "kernels/microkernels.h"
#include "kernels/x86/tile_ops.h"

namespace adjudge {

// The kernels that take over integer products where a processor has this set but not its dot products of bytes.
#ifdef WITHOUT_DOTS
namespace WITHOUT_DOTS {
void lane_gemm(const Input& input, GemmGroup group, const Context& context, GemmGroup upcoming);
}
#endif

namespace ISA {
namespace {

constexpr int kFewTokens = 12;
// A run's activations stay in the L2 cache, within these bounds. Shorter runs stage each weight more often.
constexpr int kRunBytes = (kLanes == 16 ? 640 : kLanes == 8 ? 384 : 288) << 10;
constexpr int kLeastRunTokens = kLanes == 8 ? 144 : 96, kMostRunTokens = 288;
constexpr int kValuesPerTask = 8192;  // of activations to prepare

// Up to kLanes rows of a matrix.
struct Source {
  const Weight* weight;
  int row, rows;

  INLINE Rows at(ptrdiff_t offset) const {
    return {row_of(*weight, row) + offset, weight->row_bytes, weight->codebook};
  }
};

// Writes the columns [start, start + depth), rounded up to whole blocks.
void stage(const Microkernels& kernels, Stage write, const Source& source, int start, int depth, Vec* staged) {
  const auto bytes = [&](int values) { return ptrdiff_t(values) * kernels.block_bytes / kernels.block_values; };
  const Weight& weight = *source.weight;
  const Rows rows = source.at(bytes(start));
  if (source.rows == kLanes && depth % kernels.block_values == 0) [[likely]] {
    write(rows, depth, staged);
  } else {
    char padded[kLanes * kMostSliceDepth * sizeof(float)];
    const ptrdiff_t stride = bytes(round_up(depth, kernels.block_values));
    std::memset(padded, 0, kLanes * stride);
    for (int i = 0; i < source.rows; ++i) std::memcpy(padded + i * stride, rows.first + i * rows.stride, bytes(depth));
    write({padded, stride, rows.codebook}, depth, staged);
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

INLINE int slice_depth_of(const Microkernels& kernels, int depth) {
  return kernels.slice_depth ? kernels.slice_depth : even_slice_depth(depth);
}

struct LaneTask {
  const Gemm* gemm;
  int column, first_token, tokens;
  Source sources[kMostVectors];  // those of a gate follow the others. Past the last column they have no rows
};

// Cuts products into tasks: by product, then run, then block, so that a thread keeps to the same tokens.
class LaneSchedule {
 public:
  LaneSchedule(GemmGroup group, int vectors, int run_tokens) : group_(group), vectors_(vectors) {
    for (Gemm* gemm = group.items; gemm < group.items + group.count; ++gemm) {
      gemm->first_task = tasks;
      gemm->runs = divide_up(gemm->out.rows, run_tokens);
      tasks += gemm->runs * blocks(*gemm);
    }
  }

  LaneTask operator[](int index) const {
    const Gemm* gemm = group_.items;
    for (int count = group_.count; count > 1; count -= count / 2) {
      if (gemm[count / 2].first_task <= index) gemm += count / 2;
    }
    const int run = (index - gemm->first_task) / blocks(*gemm), block = (index - gemm->first_task) % blocks(*gemm);
    const auto run_start = [&](int64_t i) { return int(i * gemm->out.rows / gemm->runs); };
    const int columns = own_vectors(*gemm) * kLanes;
    LaneTask task{gemm, block * columns, run_start(run), run_start(run + 1) - run_start(run), {}};
    for (int v = 0; v < vectors_; ++v) {
      const bool gate = v * kLanes >= columns;
      const int row = task.column + v * kLanes - gate * columns, rows = min(kLanes, gemm->out.width - row);
      task.sources[v] = {gate ? &gemm->gate : &gemm->weight, rows > 0 ? row : 0, max(rows, 0)};
    }
    return task;
  }

  INLINE int own_vectors(const Gemm& gemm) const { return gemm.gate.data ? vectors_ / 2 : vectors_; }

  int tasks = 0;

 private:
  INLINE int blocks(const Gemm& gemm) const { return divide_up(gemm.out.width, own_vectors(gemm) * kLanes); }

  GemmGroup group_;
  int vectors_;
};

// Fetches a task's weights, a few lines at each of `steps` calls.
class Fetcher {
 public:
  Fetcher(const LaneTask& task, int vectors, int steps) : vectors_(task.gemm ? vectors : 0) {
    const ptrdiff_t row_bytes = task.gemm ? task.gemm->weight.row_bytes : 0;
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

int mean_rows(GemmGroup group) {
  int64_t total = 0;
  for (int i = 0; i < group.count; ++i) total += group.items[i].out.rows;
  return total / group.count;
}

struct LaneWorkspace {
  Vec staged[kMostVectors * kStagedVecs];
  Vec sums[(kMostRunTokens + kMostUnitTokens) * kMostVectors];
  const char* tokens[kMostRunTokens];
};

class LaneGemm {
 public:
  LaneGemm(const Microkernels& kernels, const Input& input, GemmGroup group, const Context& context, GemmGroup upcoming)
      : kernels_(kernels),
        input_(input),
        context_(context),
        pool_(context.pool),
        depth_(input.x.width / input.parts),
        slice_depth_(slice_depth_of(kernels, depth_)),
        slices_(divide_up(depth_, slice_depth_)),
        tiles_(mean_rows(group) > kFewTokens ? kernels.many : kernels.few),
        schedule_(group, tiles_.vectors, run_tokens(group)),
        upcoming_(upcoming, tiles_.vectors, kMostRunTokens) {
    const ptrdiff_t rows = ptrdiff_t(input.x.rows) * input.parts;
    slice_stride_ = kernels.prepare ? rows * kernels.prepared_bytes : slice_depth_ * sizeof(float);
    const size_t bytes = pool_.size() * sizeof(LaneWorkspace) + (kernels.prepare ? slices_ * slice_stride_ : 0) +
                         (tiles_.unit ? kMostUnitTokens * kernels.prepared_bytes : 0);
    workspaces_ = reinterpret_cast<LaneWorkspace*>(context.scratch.reserve(bytes / sizeof(float)));
    prepared_ = reinterpret_cast<char*>(workspaces_ + pool_.size());
  }

  void run() const {
    if (kernels_.prepare) {
      const int rows = input_.x.rows * input_.parts, step = max(1, kValuesPerTask / depth_);
      pool_.for_each(divide_up(rows, step), [&](int task, int) {
        for (ptrdiff_t row = task * step; row < min(rows, (task + 1) * step); ++row) {
          kernels_.prepare(input_.row(row), input_.row(min(row + 1, rows - 1)), depth_,
                           prepared_ + row * kernels_.prepared_bytes, slice_stride_);
        }
      });
    }
    pool_.for_each(schedule_.tasks, [&](int index, int thread) {
      const LaneTask task = schedule_[index];
      for (int v = 0; v < tiles_.vectors; ++v) context_.count_work(index, task.sources[v].rows, task.tokens);
      if (tiles_.unit) tiles_.unit->acquire();
      compute(task, after(index, thread), workspaces_[thread]);
      if (tiles_.unit) tiles_.unit->release();
      finish(task, workspaces_[thread].sums);
    });
  }

 private:
  // Short enough for the cache, and to keep every thread busy.
  int run_tokens(GemmGroup group) const {
    const int token_bytes = kernels_.prepare ? slices_ * kernels_.prepared_bytes : depth_ * sizeof(float);
    const int blocks = LaneSchedule(group, tiles_.vectors, INT32_MAX / 2).tasks;
    const int run_bytes = tiles_.unit ? 2 * kRunBytes : kRunBytes;  // processors with AMX have 2 MiB of L2 cache
    const int cached = max(kLeastRunTokens, min(run_bytes / token_bytes, kMostRunTokens));
    const int rows = max(1, mean_rows(group)), threads = pool_.size(), least_runs = divide_up(rows, cached);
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
  LaneTask after(int index, int thread) const {
    if (index + 1 < pool_.first_task(thread + 1, schedule_.tasks)) return schedule_[index + 1];
    const int first = pool_.first_task(thread, upcoming_.tasks);
    return first < upcoming_.tasks ? upcoming_[first] : LaneTask{};
  }

  void compute(const LaneTask& task, const LaneTask& next, LaneWorkspace& workspace) const {
    const Gemm& gemm = *task.gemm;
    for (int t = 0, i = task.first_token; t < task.tokens; ++t, ++i) {
      const ptrdiff_t row = gemm.input_row(i);
      workspace.tokens[t] =
          kernels_.prepare ? prepared_ + row * kernels_.prepared_bytes : reinterpret_cast<const char*>(input_.row(row));
    }
    const Source* const sources = task.sources;
    const bool whole = sources[1].rows == kLanes && depth_ % kernels_.block_values == 0;
    const bool unscaled = !gemm.weight.scales && !gemm.gate.scales;
    if (task.tokens == 1 && tiles_.vectors == kFewVectors && kernels_.gemv && whole && unscaled) {
      const Source* const ahead = next.gemm ? next.sources : sources;
      return kernels_.gemv({{sources[0].at(0), sources[1].at(0)},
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
        stage(kernels_, tiles_.unit ? tiles_.unit->stage : kernels_.stage, sources[v], start, depth,
              workspace.staged + v * kStagedVecs);
      }
      for (int tile = 0, token = 0; tile < tiles; ++tile) {
        const int count = least + (tile < larger);
        fetcher.step();
        if (start + depth == depth_) fetch_outputs(task, token, count);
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

  // Fetches what the epilogue will touch for some tokens. Their rows are far apart, which the processor does not
  // foresee.
  INLINE void fetch_outputs(const LaneTask& task, int first, int count) const {
    const Matrix &out = task.gemm->out, &residual = task.gemm->residual;
    const int end = task.column + schedule_.own_vectors(*task.gemm) * kLanes;
    for (int row = task.first_token + first; row < task.first_token + first + count; ++row) {
      for (int column = task.column; column < end; column += kLineFloats) {
        prefetch(out.row(row) + column);
        if (residual.data) prefetch(residual.row(row) + column);
      }
    }
  }

  // The epilogue takes a vector of columns for several tokens at a time, so that their activations overlap.
  [[gnu::noinline]] void finish(const LaneTask& task, const Vec* sums) const {
    constexpr int kTokens = 16;
    const Gemm gemm = *task.gemm;  // a copy, which no store can change
    const Matrix &out = gemm.out, &residual = gemm.residual;
    const int vectors = schedule_.own_vectors(gemm), columns = min(vectors * kLanes, out.width - task.column);
    const int stride = tiles_.vectors;
    for (int first = 0; first < task.tokens; first += kTokens, sums += kTokens * stride) {
      const int count = min(kTokens, task.tokens - first), row = task.first_token + first;
      for_vectors(columns, [&](int i, int n) __attribute__((always_inline)) {
        const int column = task.column + i;
        const auto bias_of = [&](const float* bias) { return bias ? load(bias + column, n) : splat(-0.0f); };
        const Vec bias = bias_of(gemm.bias), gate_bias = bias_of(gemm.gate_bias);
        const Vec* const own = sums + i / kLanes;
        Vec values[kTokens];
        for (int t = 0; t < count; ++t) values[t] = own[t * stride] + bias;
        activate(gemm.function, reinterpret_cast<float*>(values), count);
        for (int t = 0; t < count; ++t) {
          Vec value = values[t];
          if (gemm.gate.data) value *= own[t * stride + vectors] + gate_bias;
          if (residual.data) value += load(residual.row(row + t) + column, n);
          store(out.row(row + t) + column, value, n);
        }
      });
    }
  }

  const Microkernels& kernels_;
  const Input& input_;
  const Context& context_;
  ThreadPool& pool_;
  const int depth_, slice_depth_, slices_;
  const Tiles& tiles_;
  const LaneSchedule schedule_, upcoming_;
  ptrdiff_t slice_stride_;  // between the slices of a token, in bytes
  LaneWorkspace* workspaces_;
  char* prepared_;  // [slices][rows][prepared_bytes]
};

Microkernels microkernels_for(Format format, bool integer, [[maybe_unused]] int rows,
                              [[maybe_unused]] const Context& context) {
#if defined(ISA_AVX512) && defined(HAS_AMX) && !defined(ISA_AVX512BW)
  // A tile costs as much as a full one, so VNNI is faster for a speculative step or a few streams.
  if (integer && context.extension == Extension::amx && rows > 2 * kMostUnitTokens)
    return amx_integer_microkernels(format);
  if (context.arithmetic >= Arithmetic::bf16)
    return bf16_microkernels(format, context.arithmetic == Arithmetic::compensated);
#elif defined(ISA_NEON) && defined(HAS_I8MM)
  if (integer && context.extension == Extension::i8mm) return i8mm_microkernels(format);
#endif
  return integer ? integer_microkernels(format) : float_microkernels(format);
}

}  // namespace

void lane_gemm(const Input& input, GemmGroup group, const Context& context, GemmGroup upcoming) {
  const Format format = group.items[0].weight.format;
  const bool integer = context.arithmetic == Arithmetic::integer && format >= Format::q4_0;
  if constexpr (kHasTiles) {
    if (context.arithmetic >= Arithmetic::bf16 && context.extension == Extension::amx)
      return tile_gemm(input, group, context);
  }
#ifdef WITHOUT_DOTS
  if (integer && context.extension == Extension::none) return WITHOUT_DOTS::lane_gemm(input, group, context, upcoming);
#endif
  const Microkernels kernels = microkernels_for(format, integer, mean_rows(group), context);
  LaneGemm(kernels, input, group, context, upcoming).run();
}

void dequantize_row(const Weight& weight, int row, int width, float* target) {
  const Microkernels& kernels = float_microkernels(weight.format);
  Weight repeated = weight;  // in every lane
  repeated.data = row_of(weight, row);
  repeated.row_bytes = 0;
  repeated.first_row += row;
  Vec staged[kMostSliceDepth];
  for (int start = 0; start < width; start += kMostSliceDepth) {
    const int depth = min(kMostSliceDepth, width - start);
    stage(kernels, kernels.stage, {&repeated, 0, weight.scales ? 1 : kLanes}, start, depth, staged);
    for (int k = 0; k < depth; ++k) target[start + k] = staged[k][0];
  }
}

}  // namespace ISA
}  // namespace adjudge
