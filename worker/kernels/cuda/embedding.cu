// The gradient of an embedding table. Atomic sums would come in another order each time, so the
// tokens are sorted by id, and the block at the start of an id's run adds up all of it.

#include "worker/kernels/cuda/device.h"

namespace lockstep::cuda {
namespace {

constexpr int kRowsAtOnce = 8;

template <typename T>
__global__ void EmbeddingBackwardKernel(int64_t count, int64_t width, const int64_t* ids,
                                        const int64_t* tokens, const void* dy,
                                        float* table_gradient) {
  const int64_t first = blockIdx.x;
  const int64_t id = Read(ids + first);
  if (id < 0 || (first > 0 && Read(ids + first - 1) == id)) return;
  const int64_t column = ColumnInTile(blockIdx.y);
  const int64_t left = width - column;
  const Pack<float> old = Load<float>(table_gradient, id * width + column, left);
  Floats sum = {};
  // A common token has a long run, so several rows are on their way at once.
  for (int64_t i = first; i < count && Read(ids + i) == id; i += kRowsAtOnce) {
    int64_t token[kRowsAtOnce];
    Pack<T> d[kRowsAtOnce];
    LOCKSTEP_UNROLL
    for (int j = 0; j < kRowsAtOnce; ++j) {
      const int64_t next = Least(i + j, count - 1);
      const int64_t its_token = Read(tokens + next);
      token[j] = next == i + j && Read(ids + next) == id ? its_token : -1;
    }
    LOCKSTEP_UNROLL
    for (int j = 0; j < kRowsAtOnce; ++j) {
      d[j] = Load<T>(dy, token[j] * width + column, token[j] >= 0 ? left : 0);
    }
    LOCKSTEP_UNROLL
    for (const Pack<T>& row : d) ForPack([&](int k) { sum[k] += row[k]; });
  }
  Store(table_gradient, id * width + column, left,
        PackOf<float>([&](int k) { return old[k] + sum[k]; }));
}

}  // namespace

void EmbeddingBackward(Dtype dtype, int64_t count, int64_t width, const int64_t* ids,
                       const int64_t* tokens, const void* dy, float* table_gradient) {
  const unsigned threads = ThreadsFor(width, kThreads);
  WithType(dtype, [&](auto type) {
    Launch(EmbeddingBackwardKernel<decltype(type)>, RowTiles(count, width, threads), threads, count,
           width, ids, tokens, dy, table_gradient);
  });
}

}  // namespace lockstep::cuda
