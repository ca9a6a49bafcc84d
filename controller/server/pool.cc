#include "controller/server/pool.h"

#include <algorithm>
#include <functional>
#include <map>
#include <ranges>
#include <string>
#include <utility>

namespace lockstep {
namespace {

bool IsCpu(const v1::Worker& worker) { return worker.device() == "cpu"; }

// `workers` are of one kind, the largest first. A job would get the largest, spread over the hosts.
Hardware HardwareOf(const std::vector<v1::Worker>& workers, int taken) {
  std::map<std::string, int> by_host;
  for (const v1::Worker& worker : workers) ++by_host[worker.host()];
  const int hosts = static_cast<int>(by_host.size());
  const int fullest = std::ranges::max(std::views::values(by_host));

  // If the job needs more workers than there are, those to come may be as large as any.
  const v1::Worker& worker = workers[taken <= std::ssize(workers) ? taken - 1 : 0];
  Hardware hardware = HardwareLike(worker.device_name(), !IsCpu(worker));
  hardware.memory_bytes = static_cast<double>(worker.memory_bytes());
  hardware.devices_per_host = fullest;
  double cores = 1;
  if (IsCpu(worker)) {
    const int sharers = std::min(fullest, (taken + hosts - 1) / hosts);
    hardware.memory_bytes /= sharers;
    cores = worker.threads() > 0 ? worker.threads() : 1.0 * std::max(1, worker.cores()) / sharers;
  }
  for (const auto& [precision, flops] :
       {std::pair{"fp32", &hardware.fp32_flops}, std::pair{"bf16", &hardware.bf16_flops},
        std::pair{"fp16", &hardware.fp16_flops}}) {
    const auto peak = worker.peak_flops().find(precision);
    if (peak != worker.peak_flops().end() && peak->second > 0) *flops = kReach * peak->second;
    *flops *= cores;
  }
  return hardware;
}

}  // namespace

Pool PoolOf(std::vector<v1::Worker> workers) {
  std::erase_if(workers, [](const v1::Worker& worker) {
    return worker.state() == v1::Worker::DRAINING || worker.memory_bytes() <= 0;
  });
  if (!std::ranges::all_of(workers, IsCpu)) std::erase_if(workers, IsCpu);
  std::ranges::stable_sort(workers, std::greater(), &v1::Worker::memory_bytes);
  const int count = static_cast<int>(workers.size());
  return {count, std::bind_front(HardwareOf, std::move(workers))};
}

}  // namespace lockstep
