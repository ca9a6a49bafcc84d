#include "common/job/open_choices.h"

#include <algorithm>

#include "common/topology/mesh.h"

namespace lockstep {
namespace {

int FewestReplicas(const v1::JobSpec& job) {
  const int ep = std::max(1, job.parallelism().ep());
  for (int dp = ep; dp <= Mesh::kMaxSize; dp += ep) {
    if (dp >= job.recovery().min_dp() && job.training().global_batch_size() % dp == 0) return dp;
  }
  return ep;
}

}  // namespace

void FillOpenChoices(const v1::JobSpec& written, v1::JobSpec& job, JobProblems& problems) {
  const v1::ParallelismSpec& given = written.parallelism();
  v1::ParallelismSpec& spec = *job.mutable_parallelism();
  if (!given.has_dp()) spec.set_dp(FewestReplicas(job));
  if (!given.has_schedule() && given.chunks() > 1) spec.set_schedule("interleaved");
  if (job.model().has_graph()) {
    problems.push_back({"parallelism.auto",
                        "cannot be used with a graph, whose blocks' sizes only the workers know"});
  }
  if (!given.placement().empty()) {
    problems.push_back({"parallelism.placement", "cannot be used with auto"});
  }
}

void ClearOpenChoices(const v1::JobSpec& written, v1::JobSpec& job) {
  const v1::ParallelismSpec& given = written.parallelism();
  v1::ParallelismSpec& spec = *job.mutable_parallelism();
  if (!given.has_tp()) spec.clear_tp();
  if (!given.has_dp()) spec.clear_dp();
  if (!given.has_pp()) spec.clear_pp();
  if (!given.has_ep()) spec.clear_ep();
  if (!given.has_schedule()) spec.clear_schedule();
  if (!given.has_chunks()) spec.clear_chunks();
  if (!given.has_zero_stage()) spec.clear_zero_stage();
  if (!given.has_sequence_parallel()) spec.clear_sequence_parallel();
  if (!written.training().has_micro_batch_size()) job.mutable_training()->clear_micro_batch_size();
  if (!written.training().has_recompute()) job.mutable_training()->clear_recompute();
}

}  // namespace lockstep
