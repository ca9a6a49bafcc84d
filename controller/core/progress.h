// The steps of one attempt: which are granted, with what orders, and how far each rank has come.
#pragma once

#include <deque>
#include <map>
#include <set>
#include <vector>

#include "lockstep/v1/worker.pb.h"

namespace lockstep {

class Progress {
 public:
  // A rank may report step n only as it asks for n + 2, so a smaller window would make it wait.
  static constexpr int kMinWindow = 3;
  static constexpr int kMaxWindow = 256;
  // Fast steps are granted this far ahead, which is also how long a pause takes to act.
  static constexpr double kWindowSeconds = 0.5;

  // `job` must outlive this. The first step to run is `start_step + 1`.
  Progress(const v1::JobSpec& job, int ranks, int start_step);

  // Takes what is new in a report, and says whether anything was.
  bool Absorb(int rank, const v1::AttemptReport& report);
  // The steps that every rank has finished since the last call.
  std::vector<v1::StepMetrics> TakeSteps();
  // The saves of finished steps for which every rank has a result, each by rank.
  std::vector<std::vector<v1::SaveResult>> TakeSaves();

  // Once all ranks are ready, grants a window ahead of the slowest, but no step past `limit`.
  void Grant(int limit);
  // Orders a save after the first step that is not granted yet, and gives that step.
  int SaveAtNextGrant();
  // Writes the grant, its orders and the acknowledgements.
  void Fill(v1::Assignment& assignment) const;

  bool listening() const { return listening_; }
  bool ready() const { return ready_ranks_ == ranks_.size(); }
  int step() const { return step_; }
  int granted() const { return granted_; }
  int StepOf(int rank) const { return ranks_[rank].step; }
  bool WillSave(int step) const { return saves_.contains(step); }
  // For a step whose save has been taken: whether it made no update.
  bool WasSkipped(int step) const { return skipped_saves_.contains(step); }
  std::vector<int> SaveSteps() const;
  // Whether every rank has reported the steps through `step`, and their saves have been taken.
  bool HasFinished(int step) const {
    return step_ >= step && (saves_.empty() || saves_.begin()->first > step);
  }
  bool RestsAt(int step) const { return ready() && HasFinished(step); }
  // The recent average; zero until two steps are finished.
  double StepSeconds() const;

 private:
  struct RankProgress {
    bool ready = false;
    int step = 0;
  };
  struct OpenStep {
    v1::StepMetrics metrics;
    size_t reports = 0;
  };

  bool AbsorbStep(int rank, const v1::StepMetrics& metrics);
  bool IsDue(int step, int every) const;

  const v1::JobSpec& job_;
  std::vector<RankProgress> ranks_;
  bool listening_ = false;
  size_t ready_ranks_ = 0;
  int step_;
  int granted_;
  int last_taken_save_ = 0;
  std::map<int, OpenStep> open_steps_;
  std::map<int, std::map<int, v1::SaveResult>> saves_;  // By step, then rank.
  std::set<int> skipped_saves_;
  std::deque<double> step_times_;
};

}  // namespace lockstep
