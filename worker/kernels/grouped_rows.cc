#include "worker/kernels/grouped_rows.h"

#include <algorithm>

#include "ATen/TensorOperators.h"
#include "ATen/ops/arange.h"
#include "ATen/ops/cat.h"
#include "worker/kernels/ops.h"

namespace lockstep {
namespace {

// CUDA's grouped product wants groups that are multiples of 16 bytes long.
constexpr int64_t kFusedTile = 16;
constexpr int64_t kFusedGroups = 1023;  // The most that it takes.

// An index past the last row gives zeros.
at::Tensor Take(const at::Tensor& rows, const at::Tensor& index) {
  if (rows.size(0) == 0) return rows.new_zeros({index.size(0), rows.size(1)});
  return rows.index_select(0, index.clamp_max(rows.size(0) - 1))
      .masked_fill_(index.ge(rows.size(0)).unsqueeze(1), 0);
}

}  // namespace

GroupedRows::Method GroupedRows::MethodFor(const std::vector<at::Tensor>& weights) {
  const auto fits = [](const at::Tensor& weight) {
    return weight.scalar_type() == at::kBFloat16 && weight.size(0) <= kFusedGroups &&
           KernelsFor(weight).grouped_product != ReferenceKernels().grouped_product &&
           weight.size(1) % 8 == 0 && weight.size(2) % 8 == 0 && weight.storage_offset() % 8 == 0;
  };
  if (std::ranges::all_of(weights, fits)) return Method::kFused;
  return weights.front().is_cpu() ? Method::kLoop : Method::kTiles;
}

GroupedRows::GroupedRows(const at::Tensor& group_of, int64_t groups, int64_t most, Method method)
    : method_(method) {
  const int64_t rows = group_of.size(0);
  const at::Tensor counts =
      group_of.new_zeros({groups + 1}).scatter_add_(0, group_of, group_of.new_ones({rows}));
  const int64_t tile = method == Method::kFused ? kFusedTile : most / groups + 1;
  // No group is left empty, and each wastes at most a tile.
  const at::Tensor sizes =
      method == Method::kLoop ? counts : (counts.div(tile, "floor") + 1) * tile;
  const at::Tensor ends = sizes.cumsum(0);
  int64_t slots = (most / tile + groups) * tile;
  if (method == Method::kLoop) {
    sizes_.assign(counts.data_ptr<int64_t>(), counts.data_ptr<int64_t>() + groups);
    slots = ends.data_ptr<int64_t>()[groups - 1];
  } else if (method == Method::kFused) {
    ends_ = ends.narrow(0, 0, groups).to(at::kInt);
  } else {
    const at::Tensor starts = at::arange(0, slots, tile, ends.options()).unsqueeze(1);
    group_of_tile_ = starts.ge(ends.narrow(0, 0, groups - 1)).sum(1);
  }

  // A row's slot is its place in the sorted order, moved on by the padding of the groups before its
  // own. Rows of no group go to one slot past the end, which is then cut off.
  const at::Tensor numbers = at::arange(rows, ends.options());
  const at::Tensor order = group_of.argsort(/*stable=*/true, 0, /*descending=*/false);
  const at::Tensor padding_before = (ends - sizes) - (counts.cumsum(0) - counts);
  slot_of_row_ = numbers.new_empty({rows})
                     .scatter_(0, order, numbers)
                     .add_(padding_before.index_select(0, group_of))
                     .masked_fill_(group_of.eq(groups), slots);
  row_of_slot_ =
      numbers.new_full({slots + 1}, rows).scatter_(0, slot_of_row_, numbers).narrow(0, 0, slots);
}

at::Tensor GroupedRows::Pack(const at::Tensor& rows) const { return Take(rows, row_of_slot_); }

at::Tensor GroupedRows::Unpack(const at::Tensor& packed) const {
  return Take(packed, slot_of_row_);
}

at::Tensor GroupedRows::Tiled(const at::Tensor& packed) const {
  const int64_t tiles = group_of_tile_.size(0);
  return packed.reshape({tiles, packed.size(0) / tiles, packed.size(1)});
}

at::Tensor GroupedRows::Multiply(const at::Tensor& packed, const at::Tensor& weights) const {
  if (method_ == Method::kFused) {
    return KernelsFor(weights).grouped_product(packed.contiguous(), weights, ends_);
  }
  if (method_ == Method::kTiles) {
    return Tiled(packed).bmm(weights.index_select(0, group_of_tile_)).flatten(0, 1);
  }
  std::vector<at::Tensor> parts = packed.split_with_sizes(sizes_);
  for (int64_t group = 0; at::Tensor& part : parts) part = MatrixProduct(part, weights[group++]);
  return at::cat(parts);
}

void GroupedRows::AccumulateProducts(const at::Tensor& sums, const at::Tensor& left,
                                     const at::Tensor& right) const {
  if (method_ == Method::kFused) {
    sums.add_(KernelsFor(left).grouped_product(left.contiguous().t(), right.contiguous(), ends_));
  } else if (method_ == Method::kTiles) {
    sums.index_add_(0, group_of_tile_,
                    KernelsFor(left).batched_product(Tiled(left).transpose(1, 2), Tiled(right)));
  } else {
    const std::vector<at::Tensor> a = left.split_with_sizes(sizes_);
    const std::vector<at::Tensor> b = right.split_with_sizes(sizes_);
    for (int64_t group = 0; group < sums.size(0); ++group) {
      if (sizes_[group] > 0) AccumulateProduct(sums[group], a[group].t(), b[group]);
    }
  }
}

}  // namespace lockstep
