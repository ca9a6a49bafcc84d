#include "worker/trainer/batches.h"

#include <algorithm>
#include <span>

#include "worker/device/marker.h"
#include "worker/trainer/errors.h"

namespace lockstep {

Batch ReadBatch(const v1::JobSpec& job, const Dataset& dataset, Range samples, int replica,
                c10::Device device) {
  const int64_t length = job.data().sequence_length();
  const int64_t count = job.training().global_batch_size() / job.parallelism().dp();
  const at::Tensor host = HostBuffer({2, count, length}, at::kLong, device);
  const std::span<int64_t> ids(host.data_ptr<int64_t>(), host.numel());
  for (int64_t i = 0; i < count; ++i) {
    const std::span tokens = ids.subspan(i * length, length);
    const std::span targets = ids.subspan((count + i) * length, length);
    if (const int64_t index = samples.begin + replica * count + i; index < samples.end) {
      OrThrow(dataset.Read(index, tokens, targets));
    } else {
      std::ranges::fill(tokens, 0);
      std::ranges::fill(targets, kMaskedTarget);
    }
  }

  const at::Tensor both = host.to(device, at::kLong, /*non_blocking=*/true);
  Batch batch = {.targets = both[1].ne(kMaskedTarget).sum(at::kDouble)};
  const auto& given = job.parallelism().sequence_slices();
  const Shape lengths = given.empty() ? Shape{length} : Shape(given.begin(), given.end());
  for (const at::Tensor& microbatch : both.split(job.training().micro_batch_size(), 1)) {
    int64_t offset = 0;
    for (const int64_t size : lengths) {
      batch.slices.push_back({.geometry = {microbatch.size(1), size, offset},
                              .inputs = {microbatch[0].narrow(1, offset, size).contiguous(),
                                         microbatch[1].narrow(1, offset, size).contiguous()}});
      offset += size;
    }
  }
  return batch;
}

}  // namespace lockstep
