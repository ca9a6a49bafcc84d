// Initial weights. Each is a function of its position, so threads need no generator's state.

#include "worker/kernels/cuda/device.h"

namespace lockstep::cuda {
namespace {

template <typename T>
__global__ void DrawNormalKernel(NormalDraw draw, int64_t size, void* out) {
  const int64_t i = FlatIndex();
  if (i >= size) return;
  Store(out, i, size - i, PackOf<T>([&](int k) { return draw.At(draw.Position(i + k)); }));
}

}  // namespace

void DrawNormal(Dtype dtype, const NormalDraw& draw, int64_t size, void* out) {
  WithType(dtype, [&](auto type) {
    Launch(DrawNormalKernel<decltype(type)>, FlatBlocks(size), kThreads, draw, size, out);
  });
}

}  // namespace lockstep::cuda
