#include "tests/pretrained/logits.h"

#include "ATen/ops/cat.h"
#include "ATen/ops/tensor.h"
#include "common/job/job.h"
#include "tests/support/ranks.h"
#include "worker/checkpoint/loader.h"
#include "worker/generate/predictor.h"
#include "worker/models/job_model.h"
#include "worker/pipeline/interpreter.h"
#include "worker/trainer/errors.h"
#include "worker/trainer/settings.h"

namespace lockstep {

std::vector<float> ParallelLogits(const v1::JobSpec& job, const std::vector<int64_t>& tokens) {
  const int64_t length = job.data().sequence_length();
  const ModelGraph graph = OrThrow(PredictingModel(job, BuiltInBlocks()));
  const Plan plan =
      OrThrow(MakePlan(graph.graph(), PlanOptionsOf(job, graph.graph(), /*forward_only=*/true)));
  std::vector<BatchSlice> batch;
  for (const at::Tensor& row : at::tensor(tokens, at::kLong).view({-1, length}).split(1)) {
    batch.push_back({.geometry = {.length = length}, .inputs = {row, row}});
  }

  at::Tensor logits;
  RunRanks(JobLayout(job), [&](Fabric& fabric) {
    const Coordinate place = fabric.mesh().CoordinateOf(fabric.rank());
    ParameterStore store({.tensor = at::kFloat});
    const LocalModel model(graph, plan, place.pp,
                           {.store = &store,
                            .tp = {&fabric.Group(Axis::kTensor)},
                            .expert_group = &fabric.Group(Axis::kExpert)});
    OrThrow(LoadPretrained(job.model(), WeightsOf(store)));
    const RunResult result = RunPlan(plan, model, fabric.Group(Axis::kPipeline), batch, {});
    if (result.rank == place.pp && place.tp == 0) logits = at::cat(result.values).contiguous();
  });
  return {logits.data_ptr<float>(), logits.data_ptr<float>() + logits.numel()};
}

}  // namespace lockstep
