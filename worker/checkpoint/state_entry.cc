#include "worker/checkpoint/state_entry.h"

#include <array>
#include <utility>

#include "absl/strings/str_cat.h"

namespace lockstep {
namespace {

constexpr auto kDtypes = std::to_array<std::pair<at::ScalarType, std::string_view>>({
    {at::kFloat, "F32"},
    {at::kBFloat16, "BF16"},
    {at::kHalf, "F16"},
    {at::kDouble, "F64"},
    {at::kLong, "I64"},
});

}  // namespace

absl::StatusOr<std::string_view> CheckedDtype(const StateEntry& entry) {
  const at::Tensor& tensor = entry.tensor;
  if (!tensor.defined() || !tensor.is_contiguous() || tensor.numel() != entry.shard.size()) {
    return absl::InvalidArgumentError(absl::StrCat(
        entry.shard.name, " needs a contiguous tensor of ", entry.shard.size(), " elements"));
  }
  for (const auto& [type, dtype] : kDtypes) {
    if (type == tensor.scalar_type()) return dtype;
  }
  return absl::InvalidArgumentError(absl::StrCat(entry.shard.name, " is of type ",
                                                 c10::toString(tensor.scalar_type()),
                                                 ", which checkpoints do not hold"));
}

std::optional<at::ScalarType> ScalarTypeOf(std::string_view dtype) {
  for (const auto& [type, name] : kDtypes) {
    if (name == dtype) return type;
  }
  return std::nullopt;
}

}  // namespace lockstep
