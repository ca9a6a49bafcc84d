// Casts a matrix to fp8. Products in fp8 want both operands contiguous in the summed dimension, so
// the backward pass needs each matrix the other way round too, and one pass writes both.

#include "worker/kernels/cuda/device.h"
#include "worker/kernels/fp8_format.h"

namespace lockstep::cuda {
namespace {

constexpr int kTile = 64;
constexpr int kRowsPerThread = 4;  // A word of the transposed tile.
constexpr int kCastThreads = kTile / kPack * (kTile / kRowsPerThread);

template <typename T>
__global__ void LargestKernel(int64_t size, const void* x, float* parts) {
  float most = kFp8SmallestRange;
  ForShare(size, [&](int64_t i, int64_t left) {
    const Pack<T> pack = Load<T>(x, i, left);
    ForPack([&](int k) { most = fmaxf(most, fabsf(pack[k])); });
  });
  most = BlockMax(most);
  if (threadIdx.x == 0) Write(parts + blockIdx.x, most);
}

// A block takes a tile, and turns it round in shared memory so that it can write whole lines.
template <typename T>
__global__ void CastKernel(CastCall call, int parts) {
  // The extra word spreads a column over the banks.
  __shared__ uint32_t turned[kTile][kTile / kRowsPerThread + 1];
  const int64_t top = int64_t{blockIdx.x} * kTile;
  const int64_t leftmost = int64_t{blockIdx.y} * kTile;
  const unsigned across = threadIdx.x % (kTile / kPack) * kPack;
  const unsigned down = threadIdx.x / (kTile / kPack);
  const int64_t row = top + down * kRowsPerThread;
  const int64_t column = leftmost + across;
  Pack<T> x[kRowsPerThread];
  LOCKSTEP_UNROLL
  for (int r = 0; r < kRowsPerThread; ++r) {
    x[r] = Load<T>(call.x, (row + r) * call.columns + column,
                   row + r < call.rows ? call.columns - column : 0);
  }

  float largest = 0;
  for (int i = threadIdx.x; i < parts; i += kCastThreads) {
    largest = fmaxf(largest, Read(call.parts + i));
  }
  const float factor = Fp8Largest(call.e5m2) / BlockMax(largest);
  if (row + column == 0) Write(call.scale, 1 / factor);

  uint32_t of_column[kPack] = {};
  LOCKSTEP_UNROLL
  for (int r = 0; r < kRowsPerThread; ++r) {
    uint64_t of_row = 0;
    LOCKSTEP_UNROLL
    for (int k = 0; k < kPack; k += 2) {
      const uint32_t pair = PairToFp8(x[r][k] * factor, x[r][k + 1] * factor, call.e5m2);
      of_row |= uint64_t{pair} << (8 * k);
      of_column[k] |= (pair & 255) << (8 * r);
      of_column[k + 1] |= (pair >> 8) << (8 * r);
    }
    if (call.plain != nullptr && row < call.padded_rows && column < call.padded_columns) {
      Write(reinterpret_cast<uint64_t*>(call.plain + (row + r) * call.padded_columns + column),
            of_row);
    }
  }
  if (call.transposed == nullptr) return;

  ForPack([&](int k) { turned[across + k][down] = of_column[k]; });
  __syncthreads();
  constexpr int kPieces = kTile / sizeof(uint4);  // Of a line.
  for (int i = threadIdx.x; i < kTile * kPieces; i += kCastThreads) {
    const int64_t line = leftmost + i / kPieces;
    const int64_t start = top + i % kPieces * static_cast<int>(sizeof(uint4));
    if (line >= call.padded_columns || start >= call.padded_rows) continue;
    const uint32_t* words = &turned[i / kPieces][i % kPieces * 4];
    Write(reinterpret_cast<uint4*>(call.transposed + line * call.padded_rows + start),
          uint4{words[0], words[1], words[2], words[3]});
  }
}

}  // namespace

void CastToFp8(Dtype dtype, const CastCall& call) {
  const int64_t size = call.rows * call.columns;
  const auto parts = static_cast<int>(ReductionParts(size));
  const dim3 tiles = {static_cast<unsigned>(DivideUp(call.rows, kTile)),
                      static_cast<unsigned>(DivideUp(call.columns, kTile))};
  WithType(dtype, [&](auto type) {
    using T = decltype(type);
    Launch(LargestKernel<T>, static_cast<unsigned>(parts), kThreads, size, call.x, call.parts);
    Launch(CastKernel<T>, tiles, kCastThreads, call, parts);
  });
}

}  // namespace lockstep::cuda
