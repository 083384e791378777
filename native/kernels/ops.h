// The ops of a plan, as src/adjudge/backends/reference/ defines them.
#pragma once

#include "runtime/context.h"

namespace adjudge::ISA {

void linear(const Op& op, const Context& context);  // and its siblings
void head_linear(const Op& op, const Context& context);
void route(const Op& op, const Context& context);
void experts(const Op& op, const Context& context);

void attention(const Op& op, const Context& context);
void rope_attention(const Op& rope, const Context& context);  // the attention op that follows, on what it would turn
void cached_attention(const Op& op, const Context& context);
void causal_conv(const Op& op, const Context& context);
void gated_delta(const Op& op, const Context& context);

void embed(const Op& op, const Context& context);
void gather_rows(const Context& context);
void gather_columns(const Op& op, const Context& context);
void mean_rows(const Context& context);
void norm(const Op& op, const Context& context);
void elementwise(const Op& op, const Context& context);
void rope(const Op& op, const Context& context);

}  // namespace adjudge::ISA
