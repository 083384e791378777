// The linear ops, as GEMMs of one kind or another.
#include "kernels/formats.h"
#include "kernels/gemm.h"
#include "kernels/ops.h"

namespace adjudge::ISA {
namespace {

GemmGroup siblings_of(const Op* op, const Arena& arena, Gemm* room) {
  for (int i = 0; i < op->siblings; ++i) {
    const Op& each = op[i];
    room[i] = {
        each.weight, each.gate, each.bias, each.gate_bias, each.function, arena[each.out], arena[each.y], nullptr,
        0,           0,         0};
  }
  return {room, op->siblings};
}

}  // namespace

void linear(const Op& op, const Context& context) {
  const Arena& arena = context.arena;
  const Op *next = &op + op.siblings, *const end = context.plan.ops + context.plan.op_count;
  const bool in_bf16 = op.arithmetic >= Arithmetic::bf16;
  // A lone panel reads float32 weights in place, which repays a vector that is mostly empty.
  const int few_rows = op.weight.format == Format::f32 ? max(1, kLanes / 4) : kFewRows;
  if (is_plain(op.weight.format) && !op.weight.scales && !in_bf16 && context.x.rows > few_rows)
    return panel_gemm(op, context);
  while (next < end && next->code != OpCode::linear && next->code != OpCode::experts) ++next;
  Gemm own[kMostSiblings], upcoming[kMostSiblings];
  const bool foreseen = next < end && next->code == OpCode::linear;
  lane_gemm({context.x}, siblings_of(&op, arena, own), context,
            foreseen ? siblings_of(next, arena, upcoming) : GemmGroup{});
}

void head_linear(const Op& op, const Context& context) {
  auto* const group = reinterpret_cast<Gemm*>(context.outer_scratch.reserve(op.count * sizeof(Gemm) / sizeof(float)));
  const int width = context.out.width / op.count;
  for (int head = 0; head < op.count; ++head) {
    Gemm& gemm = group[head] = {};
    gemm.weight = op.weight;
    gemm.weight.data = row_of(op.weight, head * width);
    gemm.weight.first_row += head * width;
    gemm.out = {context.out.data + head * width, context.out.stride, context.out.rows, width};
    gemm.first_input_row = head * context.x.rows;
  }
  lane_gemm({context.x, op.count}, {group, op.count}, context);
}

}  // namespace adjudge::ISA
