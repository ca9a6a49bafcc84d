// Matrix products in which each row has the weight of its group, as a token has its expert's. The
// groups' sizes stay on the device, so on an accelerator every shape is that of the worst case.
#pragma once

#include <cstdint>
#include <vector>

#include "ATen/core/Tensor.h"

namespace lockstep {

// An arrangement of rows, group after group, with padding.
class GroupedRows {
 public:
  enum class Method {
    kLoop,   // A product for each group. It reads their sizes, which costs a CPU nothing.
    kFused,  // libtorch's grouped product, for bf16 in multiples of 16 bytes.
    kTiles,  // A batched product over equal tiles, each of one group: up to twice the arithmetic.
  };
  // The best for all of `weights`.
  static Method MethodFor(const std::vector<at::Tensor>& weights);

  // group_of: [n], with `groups` for a row that is in none. At most `most` rows are in one or
  // other.
  GroupedRows(const at::Tensor& group_of, int64_t groups, int64_t most, Method method);

  // [n, width] -> [slots, width], with zeros for padding. Each is the other's gradient.
  at::Tensor Pack(const at::Tensor& rows) const;
  // [slots, width] -> [n, width], with zeros for the rows of no group.
  at::Tensor Unpack(const at::Tensor& packed) const;

  // packed: [slots, a], weights: [groups, a, b] -> [slots, b]
  at::Tensor Multiply(const at::Tensor& packed, const at::Tensor& weights) const;
  // sums: [groups, a, b] += each group's left^T right, for left: [slots, a] and right: [slots, b]
  void AccumulateProducts(const at::Tensor& sums, const at::Tensor& left,
                          const at::Tensor& right) const;

 private:
  at::Tensor Tiled(const at::Tensor& packed) const;

  Method method_;
  at::Tensor slot_of_row_;      // Past the last slot for a row of no group.
  at::Tensor row_of_slot_;      // Past the last row for padding.
  std::vector<int64_t> sizes_;  // kLoop: each group's slots.
  at::Tensor ends_;             // kFused: where each group's slots end.
  at::Tensor group_of_tile_;    // kTiles.
};

}  // namespace lockstep
