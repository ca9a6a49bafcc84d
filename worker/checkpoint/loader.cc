#include "worker/checkpoint/loader.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"

namespace lockstep {
namespace {

constexpr int64_t kStagingElements = int64_t{1} << 20;

std::span<char> BytesOf(const at::Tensor& tensor) {
  return {static_cast<char*>(tensor.data_ptr()), tensor.nbytes()};
}

// For another dtype or device: piece by piece, through a host tensor of the stored dtype.
absl::Status LoadStaged(CheckpointReader& reader, const StateEntry& entry, at::ScalarType stored) {
  const at::Tensor flat = entry.tensor.detach().view({-1});
  const at::Tensor staging = at::empty({std::min(flat.numel(), kStagingElements)}, stored);
  ShardSpec part = entry.shard;
  for (int64_t begin = 0; begin < flat.numel(); begin += kStagingElements) {
    const Range range = {begin, std::min(flat.numel(), begin + kStagingElements)};
    int64_t filled = 0;
    for (const Box& box : BoxesOfFlatRange(entry.shard.box, range)) {
      part.box = box;
      RETURN_IF_ERROR(reader.Read(part, BytesOf(staging.narrow(0, filled, part.size()))));
      filled += part.size();
    }
    flat.narrow(0, begin, filled).copy_(staging.narrow(0, 0, filled));
  }
  return absl::OkStatus();
}

absl::Status Load(CheckpointReader& reader, const StateEntry& entry) {
  ASSIGN_OR_RETURN(const std::string_view dtype, CheckedDtype(entry));
  const v1::CheckpointTensor* tensor = reader.Find(entry.shard.name);
  if (tensor == nullptr) {
    return absl::NotFoundError(absl::StrCat("the checkpoint has no tensor ", entry.shard.name));
  }
  if (entry.tensor.is_cpu() && tensor->dtype() == dtype) {
    return reader.Read(entry.shard, BytesOf(entry.tensor));
  }
  const std::optional<at::ScalarType> stored = ScalarTypeOf(tensor->dtype());
  if (!stored || at::isFloatingType(*stored) != entry.tensor.is_floating_point()) {
    return absl::InvalidArgumentError(absl::StrCat(
        entry.shard.name, " is stored as ", tensor->dtype(), ", which does not load as ", dtype));
  }
  return LoadStaged(reader, entry, *stored);
}

}  // namespace

absl::Status LoadState(CheckpointReader& reader, std::span<const StateEntry> entries) {
  for (const StateEntry& entry : entries) {
    if (entry.shard.size() > 0) RETURN_IF_ERROR(Load(reader, entry));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
