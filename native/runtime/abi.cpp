// The loop over a plan.
#include "abi.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <exception>
#include <numeric>
#include <vector>

#include "runtime/context.h"

namespace adjudge {

constexpr int kMostLanes = 16;  // layouts other than rows hold whole vectors of them

struct Session {
  const Kernels& kernels;
  Extension extension;
  ThreadPool pool;
  Buffer arena{}, scratch{}, outer_scratch{};
};

Matrix Arena::operator[](const Value& value) const {
  if (!value.width) return {};
  const int column = value.column * (value.layout == Layout::vectors ? kMostLanes : 1);
  const bool few = value.layout == Layout::panels && rows[value.kind] <= few_rows;
  return {parts[value.kind] + value.offset * room[value.kind] + column, value.stride, rows[value.kind], value.width,
          few ? Layout::rows : value.layout};
}

namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

// The share of a round for which the threads work, if each takes the next task when it is free. 0 without tasks.
double busy_share(const std::vector<int64_t>& task_work, int threads) {
  std::vector<int64_t> loads(threads);
  for (const int64_t work : task_work) {
    if (work) *std::min_element(loads.begin(), loads.end()) += work;
  }
  const double longest = *std::max_element(loads.begin(), loads.end());
  return longest ? std::accumulate(loads.begin(), loads.end(), 0.0) / (longest * threads) : 0;
}

void run(Session& session, const Plan& plan, const Batch& batch, float* const* outputs, double* op_seconds,
         double* op_busy) {
  std::vector<int64_t> task_work;
  const auto room = [&](RowKind kind) { return (batch.rows(kind) + kMostLanes - 1) / kMostLanes * kMostLanes; };
  const auto floats = [&](RowKind kind) { return plan.floats_per_row[kind] * room(kind); };
  float* const memory = session.arena.reserve(floats(token_rows) + floats(selected_rows));
  const Arena arena{{memory, memory + floats(token_rows)},
                    {batch.rows(token_rows), batch.rows(selected_rows)},
                    {room(token_rows), room(selected_rows)},
                    session.kernels.few_rows};
  for (int i = 0, ran; i < plan.op_count; i += ran) {
    const Op& op = plan.ops[i];
    const auto start = op_seconds ? Clock::now() : Clock::time_point{};
    if (op_busy) task_work.assign(Context::kCountedTasks, 0);
    ran = session.kernels.run(
        op, {session.extension, op.arithmetic, plan, batch, arena, session.pool, session.scratch, session.outer_scratch,
             arena[op.out], arena[op.x], arena[op.y], arena[op.z], op_busy ? task_work.data() : nullptr});
    if (op_busy) op_busy[i] = busy_share(task_work, session.pool.size());
    if (op_seconds) op_seconds[i] += seconds_since(start);
  }
  for (int i = 0; outputs && i < plan.output_count; ++i) {
    const Matrix matrix = arena[plan.outputs[i]];
    for (ptrdiff_t row = 0; row < matrix.rows; ++row) {
      std::memcpy(outputs[i] + row * matrix.width, matrix.row(row), matrix.width * sizeof(float));
    }
  }
}

}  // namespace
}  // namespace adjudge

using namespace adjudge;

const char* adjudge_isa_name(int32_t index) {
  const InstructionSet* set = supported_set(index);
  return set ? set->name : nullptr;
}

Session* adjudge_open(int32_t isa_index, int32_t threads) try {
  const InstructionSet& set = *supported_set(isa_index);
  return new Session{*set.kernels, set.extension, ThreadPool(threads)};
} catch (const std::exception&) {
  return nullptr;
}

void adjudge_close(Session* session) { delete session; }

int32_t adjudge_run(Session* session, const Plan* plan, const Batch* batch, float* const* outputs,
                    double* op_seconds) try {
  run(*session, *plan, *batch, outputs, op_seconds, nullptr);
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}

int32_t adjudge_count_busy(Session* session, const Plan* plan, const Batch* batch, double* op_busy) try {
  run(*session, *plan, *batch, nullptr, nullptr, op_busy);
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}

void adjudge_pack(Session* session, const Weight* weight, int32_t rows, int32_t depth, char* target) {
  session->kernels.pack_weights(*weight, rows, depth, session->pool, target);
}

double adjudge_read_speed(Session* session, const char* memory, int64_t bytes) {
  constexpr int64_t kTaskBytes = 1 << 20;
  const int tasks = bytes / kTaskBytes;
  std::atomic<float> sink;
  const auto start = Clock::now();
  session->pool.for_each(tasks,
                         [&](int task, int) { sink = session->kernels.read(memory + task * kTaskBytes, kTaskBytes); });
  return tasks * kTaskBytes / seconds_since(start);
}

double adjudge_peak_flops(Session* session, int32_t tiles) {
  const auto multiply = tiles ? session->kernels.multiply_tiles : session->kernels.multiply_adds;
  constexpr int kRounds = 1 << 22, kTrials = 8;  // a trial takes about 10 ms; the best one had the fewest interruptions
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::atomic<uint64_t> operations{0};
    const auto start = Clock::now();
    session->pool.for_each(session->pool.size(),
                           [&](int, int) { operations += static_cast<uint64_t>(multiply(kRounds)); });
    best = std::max(best, operations / seconds_since(start));
  }
  return best;
}
