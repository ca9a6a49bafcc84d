// The instruction sets for which every kernel is compiled: AVX-512, AVX2, and what any x86-64 has.
// Include it before Highway, which then picks among them by the processor's features.
#pragma once

#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_EMU128 | HWY_SCALAR))
