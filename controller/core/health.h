// Tells the ranks of an attempt apart: which are silent, slow or behind, and which only wait.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "controller/core/progress.h"

namespace lockstep {

using RankTable = google::protobuf::RepeatedPtrField<v1::Rank>;

class Health {
 public:
  // `table` must outlive this. A rank whose worker has not reported for `silence`, or whose engine
  // has been frozen that long, is silent.
  Health(RankTable& table, absl::Duration silence, absl::Time now);

  // `attempt` is empty if the worker does not hold this one yet.
  void Hear(int rank, const v1::AttemptReport& attempt, bool draining, absl::Time now);

  // Writes each rank's health into the table, and the gist of it into summary(). Says whether
  // either changed. Unlike the rest, this takes time in the number of ranks.
  bool Assess(const Progress& progress, bool overdue, absl::Time now);
  // Empty if all is well. It holds no durations, so that it does not change all the time.
  const std::string& summary() const { return summary_; }

  // As in `at step 7 in forward`; empty if the rank has not said.
  std::string Whereabouts(int rank) const;
  // The rank whose engine has been frozen longest, if that is at least `duration`.
  std::optional<int> FindFrozen(absl::Duration duration) const;
  // When the rank that has been silent longest last showed a sign of life.
  absl::Time OldestReport() const;
  // When the rank that has been at one operation longest began it.
  absl::Time OldestOperation() const;

 private:
  struct Signs {
    absl::Time heard;
    absl::Time operation_began;
    std::optional<v1::Activity> activity;
    absl::Duration frozen;
    bool driver_blocked = false;
    bool failed = false;
    bool draining = false;
  };
  using Verdicts = std::vector<v1::Rank::Health>;

  void FindWhoIsBehind(const Progress& progress, Verdicts& verdicts) const;
  void FindStragglers(const Progress& progress, Verdicts& verdicts) const;
  std::string Summarize(const Verdicts& verdicts) const;

  RankTable& table_;
  const absl::Duration silence_;
  std::vector<Signs> ranks_;
  std::string summary_;
};

}  // namespace lockstep
