#include "common/plan/zbv.h"

#include <array>
#include <vector>

#include "common/plan/action.h"
#include "common/plan/order.h"
#include "common/plan/plan.h"

namespace lockstep {

std::vector<Program> SearchZbvOrder(const Plan& plan) {
  const PipelineShape& shape = plan.shape;
  std::vector<Program> programs(shape.pp);
  for (int rank = 0; rank < shape.pp; ++rank) {
    const int turn = shape.pp - 1 - rank;
    const int down = turn + shape.slices - 1;
    struct Pass {
      ActionKind kind;
      int chunk;
      int delay;
    };
    const std::array<Pass, 6> passes = {{{ActionKind::kForward, 0, 0},
                                         {ActionKind::kForward, 1, 0},
                                         {ActionKind::kBackwardInput, 1, shape.slices - 1},
                                         {ActionKind::kBackwardWeight, 1, shape.slices - 1},
                                         {ActionKind::kBackwardInput, 0, down},
                                         {ActionKind::kBackwardWeight, 0, down}}};
    for (int round = 0; round < shape.units_per_stage() + down; ++round) {
      for (const auto& [kind, chunk, delay] : passes) {
        if (round < delay || round - delay >= shape.units_per_stage()) continue;
        programs[rank].push_back(
            NthAction(kind, shape.StageOf(rank, chunk), round - delay, shape.slices));
      }
    }
  }
  return programs;
}

}  // namespace lockstep
