// The unit in which a rank saves and loads its state.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/topology/shard_spec.h"

namespace lockstep {

// A rank may have several boxes of one name. A box without elements is ignored.
struct StateEntry {
  ShardSpec shard;
  // The box's elements in row-major order: contiguous, of any shape, on any device. One of f64,
  // f32, bf16, f16 and i64.
  at::Tensor tensor;
};

// The entry's dtype as safetensors spells it, or why the entry is not as described above.
absl::StatusOr<std::string_view> CheckedDtype(const StateEntry& entry);

// The reverse, for those five dtypes.
std::optional<at::ScalarType> ScalarTypeOf(std::string_view dtype);

}  // namespace lockstep
