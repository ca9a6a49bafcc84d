// A real daemon around an engine that only pretends to train, for faults that a real trainer cannot
// be made to show on demand. The job's name says what happens at step 3:
//
//   stuck   No rank gets through it until it is aborted.
//   echo    Rank 0 loses its peer at once; the peer names the real cause only later.
//   nan     The loss is NaN and the gradient norm infinite.
//   crash   The process dies.
#include <cmath>
#include <cstdlib>
#include <limits>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "worker/daemon/worker_main.h"

namespace lockstep {
namespace {

constexpr int kFaultyStep = 3;

v1::Failure MakeFailure(v1::Failure::Reason reason, const std::string& message) {
  v1::Failure failure;
  failure.set_reason(reason);
  failure.set_message(message);
  return failure;
}

class FakeAttempt final : public Attempt {
 public:
  explicit FakeAttempt(const v1::AttemptSpec& spec)
      : name_(spec.job().name()), rank_(spec.rank()) {}

  std::optional<v1::Failure> Run(AttemptLink& link) override {
    if (rank_ == 0) link.ReportListening();
    link.ReportReady();
    for (int step = 1; link.AwaitGrant(step); ++step) {
      v1::StepMetrics metrics;
      metrics.set_step(step);
      metrics.set_loss(1.0 / (step + 2));
      if (step == kFaultyStep) {
        if (auto failure = Misbehave(metrics)) return failure;
      }
      absl::SleepFor(absl::Milliseconds(1));
      metrics.set_time(absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()));
      link.ReportStep(metrics);
    }
    return std::nullopt;
  }

  void Abort() override {
    const absl::MutexLock lock(mutex_);
    aborted_ = true;
  }

 private:
  std::optional<v1::Failure> Misbehave(v1::StepMetrics& metrics) {
    if (name_ == "crash") std::_Exit(3);
    if (name_ == "nan") {
      metrics.set_loss(std::nan(""));
      metrics.set_grad_norm(std::numeric_limits<double>::infinity());
    } else if (name_ == "stuck") {
      const absl::MutexLock lock(mutex_, absl::Condition(&aborted_));
      return MakeFailure(v1::Failure::REASON_COMMUNICATION, "aborted");
    } else if (name_ == "echo") {
      if (rank_ == 0) return MakeFailure(v1::Failure::REASON_COMMUNICATION, "connection reset");
      absl::SleepFor(absl::Milliseconds(100));
      return MakeFailure(v1::Failure::REASON_FATAL, "bad byte \xff and \x1b[2J");
    }
    return std::nullopt;
  }

  const std::string name_;
  const int rank_;
  absl::Mutex mutex_;
  bool aborted_ = false;
};

class FakeEngine final : public Engine {
 public:
  std::string device() const override { return "cpu"; }
  std::vector<std::string> block_kinds() const override { return {"pretend"}; }
  std::unique_ptr<Attempt> NewAttempt(const v1::AttemptSpec& spec) override {
    return std::make_unique<FakeAttempt>(spec);
  }
};

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::WorkerMain(argc, argv, [](const lockstep::EngineOptions&) {
    return std::unique_ptr<lockstep::Engine>(std::make_unique<lockstep::FakeEngine>());
  });
}
