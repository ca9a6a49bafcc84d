// Opens a job's data on all its ranks, which may take one of them hours of tokenizing.
#pragma once

#include <memory>

#include "common/corpus/cache_settings.h"
#include "lockstep/v1/job.pb.h"
#include "worker/comm/fabric.h"
#include "worker/data/dataset.h"

namespace lockstep {

struct JobData {
  std::shared_ptr<const Dataset> training;
  std::shared_ptr<const Dataset> validation;
};

// Returns once every rank has its data. Until then the ranks keep meeting, so that no collective
// times out, no rank looks stuck, and an aborted attempt stops its tokenizing. `training`, if
// given, takes the place of `data.train`.
JobData OpenJobData(const v1::JobSpec& job, const TokenCacheSettings& cache, Fabric& fabric,
                    std::shared_ptr<const Dataset> training);

}  // namespace lockstep
