// Matrix products in fp32. Each element is summed in one order, however many threads there are.
#pragma once

#include <cstdint>

namespace lockstep::cpu {

// Element (i, j) is data[i * row_stride + j * column_stride].
struct Strided {
  const float* data;
  int64_t row_stride;
  int64_t column_stride = 1;

  Strided From(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Strided Transposed() const { return {data, column_stride, row_stride}; }
};

// c: [m, n] = a: [m, k] x b: [k, n], or with `accumulate`, c += a x b. k is not zero.
struct Product {
  int64_t m;
  int64_t n;
  int64_t k;
  Strided a;
  Strided b;
  float* c;
  int64_t c_stride;
  bool accumulate = false;
};

// For any sizes, on libtorch's threads. One stride of `a`, and one of `b`, is 1.
void Multiply(const Product& product);

// For operands that are in the cache, on this thread. `b` has a column stride of 1, and its rows
// can be read up to a whole number of vectors.
void MultiplyInCache(const Product& product);

// Copies from: [rows, columns], one of whose strides is 1, to rows that are `stride` apart, and
// fills each with zeros up to a whole number of vectors.
void Pack(Strided from, int64_t rows, int64_t columns, float* to, int64_t stride);

// Whether Multiply is a better choice than libtorch's MKL. It depends on the processor alone.
bool MultiplyIsPreferred();

}  // namespace lockstep::cpu
