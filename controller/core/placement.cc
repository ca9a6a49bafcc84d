#include "controller/core/placement.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <tuple>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/job/job.h"

namespace lockstep {
namespace {

using Workers = std::vector<const v1::Worker*>;

// Each host's workers in the order of their devices; the fullest host first.
std::vector<Workers> ByHost(Workers workers) {
  std::ranges::stable_sort(workers, {}, [](const v1::Worker* worker) {
    return std::make_tuple(worker->device().size(), worker->device(), worker->name().size(),
                           worker->name());
  });
  std::map<std::string, Workers> named;
  for (const v1::Worker* worker : workers) named[worker->host()].push_back(worker);
  std::vector<Workers> hosts;
  hosts.reserve(named.size());
  for (auto& [name, host] : named) hosts.push_back(std::move(host));
  std::ranges::stable_sort(hosts, std::greater(), &Workers::size);
  return hosts;
}

Workers Choose(const Workers& pool, size_t size, size_t tp) {
  const std::vector<Workers> hosts = ByHost(pool);
  Workers chosen;
  // The smallest host that holds the whole job leaves the larger ones to larger jobs.
  for (const Workers& host : hosts) {
    if (host.size() >= size && (chosen.empty() || host.size() < chosen.size())) chosen = host;
  }
  if (chosen.empty()) {
    Workers leftovers;
    for (const Workers& host : hosts) {
      const auto split = host.end() - static_cast<ptrdiff_t>(host.size() % tp);
      chosen.insert(chosen.end(), host.begin(), split);
      leftovers.insert(leftovers.end(), split, host.end());
    }
    chosen.insert(chosen.end(), leftovers.begin(), leftovers.end());
  }
  chosen.resize(size);
  return chosen;
}

}  // namespace

absl::StatusOr<Workers> PlaceJob(const v1::JobSpec& job,
                                 std::span<const v1::Worker* const> workers) {
  const Mesh mesh = JobMesh(job);
  const size_t size = mesh.size();
  Workers gpus;
  Workers cpus;
  std::set<std::string> missing_kinds;
  int unfit = 0;
  for (const v1::Worker* worker : workers) {
    bool fits = true;
    for (const v1::GraphBlock& block : job.model().graph().blocks()) {
      if (absl::c_linear_search(worker->block_kinds(), block.kind())) continue;
      missing_kinds.insert(block.kind());
      fits = false;
    }
    if (!fits) {
      ++unfit;
    } else if (worker->state() == v1::Worker::IDLE) {
      (worker->device() == "cpu" ? cpus : gpus).push_back(worker);
    }
  }
  for (const Workers* pool : {&gpus, &cpus}) {
    if (pool->size() >= size) return Choose(*pool, size, mesh.layout().tp);
  }

  std::string reason = absl::StrCat("waiting for workers: needs ", size, "; ", workers.size(),
                                    " connected, ", gpus.size() + cpus.size(), " idle");
  if (!gpus.empty() && !cpus.empty()) {
    absl::StrAppend(&reason, " (", gpus.size(), " cuda and ", cpus.size(),
                    " cpu, which a job cannot mix)");
  }
  if (unfit > 0) {
    absl::StrAppend(&reason, ", ", unfit, " without the block kinds ",
                    absl::StrJoin(missing_kinds, ", "));
  }
  return absl::UnavailableError(reason);
}

int ThreadsFor(const v1::Worker& worker, std::span<const v1::Worker* const> workers) {
  if (worker.threads() > 0) return worker.threads();
  int cores = worker.cores();
  int sharers = 0;
  for (const v1::Worker* other : workers) {
    if (other->host() != worker.host() || other->core_set() != worker.core_set()) continue;
    if (other->threads() > 0) {
      cores -= other->threads();
    } else {
      ++sharers;
    }
  }
  return std::max(1, cores / std::max(1, sharers));
}

}  // namespace lockstep
