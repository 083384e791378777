// For tests: the instructions of AVX-512 BF16 and AMX, as the pseudocode of Intel's manual defines them. What faults on
// a processor aborts here. Operands are in Intel's order, and vectors are 64 bytes.
//
// ADJUDGE_MODEL_FAULTS lists instructions that give wrong results, or `arch_prctl` to have tiles refused.
#pragma once

#include <cstddef>

namespace adjudge::model {

bool request_tiles();

void vcvtne2ps2bf16(void* target, const void* high, const void* low);
void vdpbf16ps(void* sums, const void* a, const void* b);

void ldtilecfg(const void* configuration);
void tilerelease();
void tilezero(int tile);
void tileloadd(int tile, const void* rows, ptrdiff_t stride);
void tilestored(int tile, void* rows, ptrdiff_t stride);
void tdpbssd(int sums, int a, int b);
void tdpbf16ps(int sums, int a, int b);

}  // namespace adjudge::model
