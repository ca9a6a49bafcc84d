#include "worker/checkpoint/loader.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/job/pretrained_rules.h"
#include "common/pretrained/config.h"
#include "common/pretrained/weights.h"

namespace lockstep {
namespace {

constexpr int64_t kStagingElements = int64_t{1} << 20;

std::span<char> BytesOf(const at::Tensor& tensor) {
  return {static_cast<char*>(tensor.data_ptr()), tensor.nbytes()};
}

// For another dtype or device: piece by piece, through a host tensor of the stored dtype.
template <typename Reader>
absl::Status LoadStaged(Reader& reader, const StateEntry& entry, at::ScalarType stored) {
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

template <typename Reader>
absl::Status Load(Reader& reader, const StateEntry& entry, const std::string& stored_dtype) {
  ASSIGN_OR_RETURN(const std::string_view dtype, CheckedDtype(entry));
  if (entry.tensor.is_cpu() && stored_dtype == dtype) {
    return reader.Read(entry.shard, BytesOf(entry.tensor));
  }
  const std::optional<at::ScalarType> stored = ScalarTypeOf(stored_dtype);
  if (!stored || at::isFloatingType(*stored) != entry.tensor.is_floating_point()) {
    return absl::InvalidArgumentError(absl::StrCat(entry.shard.name, " is stored as ", stored_dtype,
                                                   ", which does not load as ", dtype));
  }
  return LoadStaged(reader, entry, *stored);
}

}  // namespace

absl::Status LoadState(CheckpointReader& reader, std::span<const StateEntry> entries) {
  for (const StateEntry& entry : entries) {
    if (entry.shard.size() == 0) continue;
    const v1::CheckpointTensor* tensor = reader.Find(entry.shard.name);
    if (tensor == nullptr) {
      return absl::NotFoundError(absl::StrCat("the checkpoint has no tensor ", entry.shard.name));
    }
    RETURN_IF_ERROR(Load(reader, entry, tensor->dtype()));
  }
  return absl::OkStatus();
}

absl::Status LoadPretrained(const v1::ModelSpec& model, std::span<const StateEntry> entries) {
  ASSIGN_OR_RETURN(const v1::ModelSpec config, ReadModelConfig(model.pretrained()));
  RETURN_IF_ERROR(JobProblemsToStatus(CheckPretrainedConfig(config, model)));
  ASSIGN_OR_RETURN(PretrainedWeights weights, PretrainedWeights::Open(model.pretrained(), model));
  for (const StateEntry& entry : entries) {
    ASSIGN_OR_RETURN(const std::string dtype, weights.Dtype(entry.shard.name));
    RETURN_IF_ERROR(Load(weights, entry, dtype));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
