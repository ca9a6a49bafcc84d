// Cross-entropy reads the logits twice and writes them once. Between the two passes the ranks that
// share the vocabulary exchange three numbers for each token.

#include "worker/kernels/cuda/device.h"

namespace lockstep::cuda {
namespace {

constexpr int kSoftmaxThreads = 512;

// A block takes a row. A thread's sum is relative to its running maximum, so one pass finds both.
template <typename T>
__global__ void __launch_bounds__(kSoftmaxThreads) SoftmaxSumsKernel(LogitRows rows, float* sums) {
  const int64_t row = blockIdx.x;
  float most = kLowest;
  float total = 0;
  for (int64_t c = threadIdx.x * kPack; c < rows.columns; c += blockDim.x * kPack) {
    const int64_t left = rows.columns - c;
    const Pack<T> x = Load<T>(rows.logits, row * rows.width + c, left);
    float next = most;
    ForPack([&](int k) { next = k < left ? fmaxf(next, x[k]) : next; });
    total *= __expf(most - next);
    ForPack([&](int k) { total += k < left ? __expf(x[k] - next) : 0; });
    most = next;
  }
  const float max = BlockMax(most);
  total = BlockSum(total * __expf(most - max));
  if (threadIdx.x != 0) return;
  const int64_t target = Read(rows.targets + row) - rows.first;
  const bool here = target >= 0 && target < rows.columns;
  Write(sums + row, max);
  Write(sums + rows.rows + row, total);
  Write(sums + 2 * rows.rows + row, Load<T>(rows.logits, row * rows.width + target, here)[0]);
}

__global__ void CrossEntropyKernel(int64_t ranks, int64_t rows, const float* sums,
                                   const int64_t* targets, float* merged) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  const auto of = [&](int64_t rank, int kind) {
    return Read(sums + (rank * 3 + kind) * rows + row);
  };
  float max = kLowest;
  for (int64_t rank = 0; rank < ranks; ++rank) max = fmaxf(max, of(rank, 0));
  float total = 0;
  float score = 0;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    total += of(rank, 1) * expf(of(rank, 0) - max);
    score += of(rank, 2);
  }
  Write(merged + row, max);
  Write(merged + rows + row, total);
  Write(merged + 2 * rows + row, Read(targets + row) < 0 ? 0 : logf(total) + (max - score));
}

template <typename T>
__global__ void CrossEntropyBackwardKernel(LogitRows rows, const float* merged,
                                           const float* gradients, int64_t gradient_stride,
                                           void* out) {
  const int64_t row = blockIdx.x;
  const int64_t column = ColumnInTile(blockIdx.y);
  const int64_t at = row * rows.width + column;
  const Pack<T> x = Load<T>(rows.logits, at, rows.width - column);
  const int64_t target = Read(rows.targets + row);
  const float gradient = target < 0 ? 0 : Read(gradients + row * gradient_stride);
  const float max = Read(merged + row);
  const float factor = gradient / Read(merged + rows.rows + row);
  Store(out, at, rows.width - column, PackOf<T>([&](int k) {
          if (column + k >= rows.columns) return 0.0F;
          return __expf(x[k] - max) * factor - (rows.first + column + k == target ? gradient : 0);
        }));
}

}  // namespace

void SoftmaxSums(Dtype dtype, const LogitRows& rows, float* sums) {
  WithType(dtype, [&](auto type) {
    Launch(SoftmaxSumsKernel<decltype(type)>, static_cast<unsigned>(rows.rows),
           ThreadsFor(rows.columns, kSoftmaxThreads), rows, sums);
  });
}

void CrossEntropy(int64_t ranks, int64_t rows, const float* sums, const int64_t* targets,
                  float* merged) {
  Launch(CrossEntropyKernel, static_cast<unsigned>(DivideUp(rows, kThreads)), kThreads, ranks, rows,
         sums, targets, merged);
}

void CrossEntropyBackward(Dtype dtype, const LogitRows& rows, const float* merged,
                          const float* gradients, int64_t gradient_stride, void* out) {
  const unsigned threads = ThreadsFor(rows.width, kThreads);
  WithType(dtype, [&](auto type) {
    Launch(CrossEntropyBackwardKernel<decltype(type)>, RowTiles(rows.rows, rows.width, threads),
           threads, rows, merged, gradients, gradient_stride, out);
  });
}

}  // namespace lockstep::cuda
