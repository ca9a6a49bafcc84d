#include "worker/kernels/cpu/matmul.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <tuple>

#include "worker/kernels/cpu/parallel.h"
#include "worker/kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/cpu/matmul.cc"
#include "hwy/foreach_target.h"
#include "worker/kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kLine = 16;  // Floats in a cache line.

// A tile of the result stays in registers: 24 of AVX-512's 32, or 12 of 16.
constexpr bool kWide = HWY_TARGET == HWY_AVX3;
constexpr int kTileRows = 6;
constexpr int kTileVectors = kWide ? 4 : 2;
constexpr int64_t kTileColumns = kTileVectors * kLanes;

// A block of `a` stays in the second-level cache while the panels of `b`, a tile wide, pass by.
constexpr int64_t kBlockRows = 264;
constexpr int64_t kBlockDepth = kWide ? 512 : 256;  // Processors with AVX-512 have 1 MiB or more.

// Cache lines that a tile asks for while it computes, one every few steps. Weights and their
// gradients come from main memory, and a microbatch is too small to make up for waiting on them.
struct Wanted {
  const float* const* next = nullptr;
  const float* const* end = nullptr;
};

template <int kRows, int kVectors>
void Tile(const Product& tile, Wanted wanted) {
  Vector sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = hn::Zero(kTag);

  const float* a = tile.a.data;
  const float* b = tile.b.data;
  const int64_t a_row = tile.a.row_stride;
  const int64_t a_step = tile.a.column_stride;
  const int64_t b_step = tile.b.row_stride;
  const auto step = [&]() HWY_ATTR __attribute__((always_inline)) {
    Vector row[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) row[j] = hn::LoadU(kTag, b + j * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      const Vector factor = Splat(a[i * a_row]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::MulAdd(factor, row[j], sums[i][j]);
    }
    a += a_step;
    b += b_step;
  };
  int64_t left = tile.k;
  for (; left >= 2 && wanted.next != wanted.end; left -= 2) {
    __builtin_prefetch(*wanted.next++, 0, 2);
    step();
    step();
  }
  for (; left > 0; --left) step();

  float* const c = tile.c;
  const int64_t c_stride = tile.c_stride;
  const bool accumulate = tile.accumulate;
  const int64_t last = tile.n - (kVectors - 1) * kLanes;
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    const Vector sum = sums[i / kVectors][i % kVectors];
    float* const to = c + i / kVectors * c_stride + i % kVectors * kLanes;
    if (i % kVectors < kVectors - 1 || last == kLanes) {
      hn::StoreU(accumulate ? hn::Add(sum, hn::LoadU(kTag, to)) : sum, kTag, to);
    } else {
      hn::StoreN(accumulate ? hn::Add(sum, hn::LoadN(kTag, to, last)) : sum, kTag, to, last);
    }
  }
}

template <int kRows, int kVectors = kTileVectors>
void TileOfRows(const Product& tile, Wanted wanted) {
  if constexpr (kVectors > 1) {
    if (tile.n <= (kVectors - 1) * kLanes) return TileOfRows<kRows, kVectors - 1>(tile, wanted);
  }
  Tile<kRows, kVectors>(tile, wanted);
}

// Computes the first rows of a product that is at most a tile wide, and moves on past them.
void TakeRows(Product& rest, Wanted wanted) {
  // Eight rows are better as four and four than as six and two, which leaves the multipliers idle.
  int64_t rows = 1;
  if (rest.m >= kTileRows && rest.m != 8) {
    TileOfRows<kTileRows>(rest, wanted);
    rows = kTileRows;
  } else if (rest.m >= 4) {
    TileOfRows<4>(rest, wanted);
    rows = 4;
  } else {
    TileOfRows<1>(rest, wanted);
  }
  rest.m -= rows;
  rest.a = rest.a.From(rows, 0);
  rest.c += rows * rest.c_stride;
}

// First each 4 x 4 part by itself, which needs only the cheapest shuffles, and then the parts.
HWY_INLINE void Transpose(Vector (&rows)[kLanes]) {
  const hn::ScalableTag<double> pairs;
#pragma GCC unroll 4
  for (Vector* r = rows; r < rows + kLanes; r += 4) {
    const auto low01 = hn::BitCast(pairs, hn::InterleaveLower(kTag, r[0], r[1]));
    const auto high01 = hn::BitCast(pairs, hn::InterleaveUpper(kTag, r[0], r[1]));
    const auto low23 = hn::BitCast(pairs, hn::InterleaveLower(kTag, r[2], r[3]));
    const auto high23 = hn::BitCast(pairs, hn::InterleaveUpper(kTag, r[2], r[3]));
    r[0] = hn::BitCast(kTag, hn::InterleaveLower(pairs, low01, low23));
    r[1] = hn::BitCast(kTag, hn::InterleaveUpper(pairs, low01, low23));
    r[2] = hn::BitCast(kTag, hn::InterleaveLower(pairs, high01, high23));
    r[3] = hn::BitCast(kTag, hn::InterleaveUpper(pairs, high01, high23));
  }
#if HWY_TARGET == HWY_AVX3
#pragma GCC unroll 8
  for (int j = 0; j < 8; ++j) {
    const int i = j % 4 + j / 4 * 8;
    const Vector even = hn::InterleaveEvenBlocks(kTag, rows[i], rows[i + 4]);
    rows[i + 4] = hn::InterleaveOddBlocks(kTag, rows[i], rows[i + 4]);
    rows[i] = even;
  }
#endif
  if constexpr (kLanes > 4) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      const Vector lower = hn::ConcatLowerLower(kTag, rows[i + kLanes / 2], rows[i]);
      rows[i + kLanes / 2] = hn::ConcatUpperUpper(kTag, rows[i + kLanes / 2], rows[i]);
      rows[i] = lower;
    }
  }
}

// At most a vector's length each way, from a matrix whose row stride is 1.
template <bool kWhole>
HWY_INLINE void PackSquare(Strided from, int64_t rows, int64_t columns, float* to, int64_t stride) {
  Vector square[kLanes];
#pragma GCC unroll 16
  for (int64_t j = 0; j < kLanes; ++j) {
    const float* const column = from.data + j * from.column_stride;
    square[j] = kWhole ? hn::LoadU(kTag, column) : hn::LoadN(kTag, column, j < columns ? rows : 0);
  }
  Transpose(square);
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i) {
    if (kWhole || i < rows) hn::StoreU(square[i], kTag, to + i * stride);
  }
}

void Pack(Strided from, int64_t rows, int64_t columns, float* to, int64_t stride) {
  if (from.column_stride == 1) {
    for (int64_t i = 0; i < rows; ++i, to += stride) {
      const float* const row = from.data + i * from.row_stride;
      int64_t j = 0;
      for (; j + kLanes <= columns; j += kLanes) hn::StoreU(hn::LoadU(kTag, row + j), kTag, to + j);
      if (j < columns) hn::StoreU(hn::LoadN(kTag, row + j, columns - j), kTag, to + j);
    }
    return;
  }
  for (int64_t j = 0; j < columns; j += kLanes) {
    for (int64_t i = 0; i < rows; i += kLanes) {
      if (i + kLanes <= rows && j + kLanes <= columns) {
        PackSquare<true>(from.From(i, j), kLanes, kLanes, to + i * stride + j, stride);
      } else {
        PackSquare<false>(from.From(i, j), std::min(kLanes, rows - i), columns - j,
                          to + i * stride + j, stride);
      }
    }
  }
}

void MultiplyInCache(const Product& product) {
  for (int64_t column = 0; column < product.n; column += kTileColumns) {
    Product rest = product;
    rest.n = std::min(kTileColumns, product.n - column);
    rest.b.data += column;
    rest.c += column;
    while (rest.m > 0) TakeRows(rest, {});
  }
}

// A part of a matrix, as the contiguous runs in which it lies in memory.
struct Runs {
  Runs(Strided matrix, int64_t rows, int64_t columns) : first(matrix.data) {
    const bool by_rows = matrix.column_stride == 1;
    stride = by_rows ? matrix.row_stride : matrix.column_stride;
    count = by_rows ? rows : columns;
    lines = hwy::DivCeil(by_rows ? columns : rows, kLine);
  }

  const float* first;
  int64_t stride;
  int64_t count;
  int64_t lines;  // In each run.
};

// A block times a panel. Each tile fetches its part of the result, and a share of `upcoming`.
void MultiplyPanel(Product rest, Runs upcoming) {
  constexpr int64_t kRowLines = hwy::DivCeil(kTileColumns, kLine);
  constexpr int64_t kOwnLines = kTileRows * kRowLines;
  std::array<const float*, 128> lines;
  const int64_t share = std::min(hwy::DivCeil(upcoming.count, hwy::DivCeil(rest.m, kTileRows)),
                                 (std::ssize(lines) - kOwnLines) / upcoming.lines);
  while (rest.m > 0) {
    const float** end = lines.data();
#pragma GCC unroll 24
    for (int64_t i = 0; i < kOwnLines; ++i) {
      *end++ = rest.c + i / kRowLines * rest.c_stride + i % kRowLines * kLine;
    }
    for (int64_t run = 0; run < share && upcoming.count > 0; ++run, --upcoming.count) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < upcoming.lines; ++i) *end++ = upcoming.first + i * kLine;
      upcoming.first += upcoming.stride;
    }
    TakeRows(rest, {lines.data(), end});
  }
}

// The size of the fewest equal pieces, each a multiple of `unit` and at most `most`.
int64_t EvenPiece(int64_t size, int64_t most, int64_t unit) {
  return hwy::DivCeil(hwy::DivCeil(size, hwy::DivCeil(size, most)), unit) * unit;
}

void MultiplyOnOneThread(const Product& p) {
  // An operand is read where it lies, unless its rows are so far apart that they would crowd into a
  // few cache sets, or each need a TLB entry.
  const bool pack_a =
      p.a.column_stride == 1 ? p.a.row_stride % 2048 == 0 : p.a.column_stride >= 1024;
  const bool pack_b = !kWide || p.b.column_stride != 1 || p.b.row_stride > 512 || p.n % kLanes != 0;
  const int64_t height = EvenPiece(p.m, kBlockRows, 24);
  const int64_t depth = EvenPiece(p.k, kBlockDepth, kLine);
  const int64_t block_stride = depth | kLine;  // An odd number of lines spreads over all sets.
  const Scratch scratch(pack_a ? height * block_stride : 0);
  float* const block = scratch.data();
  alignas(
      64) float panel[kBlockDepth * kTileColumns];  // On the stack it stays in this core's cache.
  const auto panel_at = [&](int64_t k, int64_t column) {
    return Runs(p.b.From(k, column), std::min(depth, p.k - k),
                std::min(kTileColumns, p.n - column));
  };
  for (int64_t row = 0; row < p.m; row += height) {
    for (int64_t k = 0; k < p.k; k += depth) {
      Product part = {.m = std::min(height, p.m - row),
                      .k = std::min(depth, p.k - k),
                      .a = pack_a ? Strided{block, block_stride} : p.a.From(row, k),
                      .c_stride = p.c_stride,
                      .accumulate = p.accumulate || k > 0};
      if (pack_a) HWY_NAMESPACE::Pack(p.a.From(row, k), part.m, part.k, block, block_stride);
      for (int64_t column = 0; column < p.n; column += kTileColumns) {
        part.n = std::min(kTileColumns, p.n - column);
        part.b = pack_b ? Strided{panel, kTileColumns} : p.b.From(k, column);
        part.c = p.c + row * p.c_stride + column;
        if (pack_b) HWY_NAMESPACE::Pack(p.b.From(k, column), part.k, part.n, panel, kTileColumns);
        MultiplyPanel(part, column + kTileColumns < p.n
                                ? panel_at(k, column + kTileColumns)
                                : panel_at(k + depth < p.k ? k + depth : 0, 0));
      }
    }
  }
}

void Multiply(const Product& p) {
  // Each thread takes a rectangle of the result. The cost is its area, and what it has to pack.
  const int threads = ThreadsFor(p.m * p.n * p.k, int64_t{1} << 19);
  // A small `b` is read quickly, and splitting by rows leaves each token in one core's cache, as
  // the other kernels do.
  const int64_t column_cost = p.k * p.n <= int64_t{1} << 17 ? 0 : 8;
  int64_t height = 0;
  int64_t width = 0;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int across = threads; across > 0; --across) {
    const int64_t h = hwy::DivCeil(p.m, kLine * (threads / across)) * kLine;
    const int64_t w = hwy::DivCeil(p.n, kTileColumns * across) * kTileColumns;
    const int64_t cost = h * w + 8 * h + column_cost * w;
    if (cost < least) std::tie(least, height, width) = std::tuple(cost, h, w);
  }
  const int64_t across = hwy::DivCeil(p.n, width);
  ForEachPart(static_cast<int>(across * hwy::DivCeil(p.m, height)), [&](int part) {
    const int64_t row = part / across * height;
    const int64_t column = part % across * width;
    MultiplyOnOneThread({std::min(height, p.m - row), std::min(width, p.n - column), p.k,
                         p.a.From(row, 0), p.b.From(0, column), p.c + row * p.c_stride + column,
                         p.c_stride, p.accumulate});
  });
}

bool HasFusedMultiplyAdd() { return HWY_NATIVE_FMA != 0; }

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(Multiply);
HWY_EXPORT(MultiplyInCache);
HWY_EXPORT(Pack);
HWY_EXPORT(HasFusedMultiplyAdd);

void Multiply(const Product& product) {
  if (product.m > 0 && product.n > 0) HWY_DYNAMIC_DISPATCH(Multiply)(product);
}

void MultiplyInCache(const Product& product) { HWY_DYNAMIC_DISPATCH(MultiplyInCache)(product); }

void Pack(Strided from, int64_t rows, int64_t columns, float* to, int64_t stride) {
  HWY_DYNAMIC_DISPATCH(Pack)(from, rows, columns, to, stride);
}

// MKL has its best code for Intel's processors only.
bool MultiplyIsPreferred() {
  return !__builtin_cpu_is("intel") && HWY_DYNAMIC_DISPATCH(HasFusedMultiplyAdd)();
}

}  // namespace lockstep::cpu
#endif
