#include "worker/trainer/torch_engine.h"

#include <chrono>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <ranges>
#include <utility>

#include "ATen/Parallel.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/checkpoint/directory.h"
#include "common/job/job.h"
#include "worker/checkpoint/saver.h"
#include "worker/commands.h"
#include "worker/trainer/errors.h"
#include "worker/trainer/trainer.h"

namespace lockstep {
namespace {

// A longer wait for a grant is a pause, which says nothing of the training's speed.
constexpr std::chrono::seconds kPause{1};

constexpr const char* kBrokenStep = "communication failed or was aborted during the step";

v1::Failure FailureOf(v1::Failure::Reason reason, const char* message) {
  v1::Failure failure;
  failure.set_reason(reason);
  failure.set_message(message);
  return failure;
}

template <typename Function>
std::optional<v1::Failure> Caught(const Function& function) {
  try {
    function();
    return std::nullopt;
  } catch (const AddressInUseError& error) {
    return FailureOf(v1::Failure::REASON_ADDRESS_IN_USE, error.what());
  } catch (const CommunicationError& error) {
    return FailureOf(v1::Failure::REASON_COMMUNICATION, error.what());
  } catch (const DamagedCheckpointError& error) {
    return FailureOf(v1::Failure::REASON_CHECKPOINT_DAMAGED, error.what());
  } catch (const c10::DistError& error) {
    return FailureOf(v1::Failure::REASON_COMMUNICATION, error.what_without_backtrace());
  } catch (const c10::Error& error) {
    return FailureOf(v1::Failure::REASON_FATAL, error.what_without_backtrace());
  } catch (const std::bad_alloc&) {
    return FailureOf(v1::Failure::REASON_FATAL, "out of memory");
  } catch (const std::exception& error) {
    return FailureOf(v1::Failure::REASON_FATAL, error.what());
  } catch (...) {
    return FailureOf(v1::Failure::REASON_FATAL, "a block threw something that is no exception");
  }
}

class TorchAttempt final : public Attempt {
 public:
  TorchAttempt(v1::AttemptSpec spec, Backend& backend, const BlockRegistry& registry)
      : spec_(std::move(spec)), backend_(backend), registry_(registry) {}

  std::optional<v1::Failure> Run(AttemptLink& link) override {
    std::optional<v1::Failure> failure = Caught([&] {
      at::set_num_threads(std::max(1, spec_.threads()));
      Fabric fabric(backend_, JobMesh(spec_.job()), spec_.rank(),
                    absl::StrCat(spec_.job_id(), "/", spec_.attempt()));
      Expose(&fabric);
      const absl::Cleanup hide = [&] { Expose(nullptr); };
      if (spec_.rank() == 0) {
        fabric.Listen(spec_.rendezvous_host(), spec_.rendezvous_port());
        link.ReportListening();
      }
      fabric.Join(spec_.rendezvous_host(), spec_.rendezvous_port());
      Train(fabric, link);
    });
    if (const auto broken = Caught([&] { backend_.ReleaseMemory(); })) {
      // Only a new process clears a CUDA error, and this one would fail every job that it took.
      std::cerr << "exiting, because the device is unusable: " << broken->message() << "\n";
      std::_Exit(1);
    }
    return failure;
  }

  void Abort() override {
    const std::scoped_lock lock(mutex_);
    aborted_ = true;
    if (fabric_ != nullptr) fabric_->Abort();
  }

 private:
  void Expose(Fabric* fabric) {
    const std::scoped_lock lock(mutex_);
    fabric_ = fabric;
    if (aborted_ && fabric != nullptr) fabric->Abort();
  }

  void Train(Fabric& fabric, AttemptLink& link) {
    const std::string& directory = spec_.job().checkpoint().directory();
    if (!directory.empty()) {
      OrThrow(CheckSharedDirectory(directory, spec_.directory_token(), spec_.rank()));
    }
    Trainer trainer(spec_.job(), fabric, registry_, {spec_.checkpoint(), spec_.weights_only()});
    CheckpointSaver saver({directory, spec_.job_id(), spec_.attempt(), spec_.rank()});
    link.ReportReady();

    // On a GPU a step is read only after the next has been queued, so the device never runs dry.
    std::optional<StepOutcome> unread;
    const auto report = [&] {
      if (!unread) return;
      unread->finished().Wait();
      if (!fabric.Healthy()) throw CommunicationError(kBrokenStep);
      v1::StepMetrics metrics = std::exchange(unread, std::nullopt).value().Read();
      metrics.set_peak_memory_mib(static_cast<double>(backend_.PeakMemoryBytes()) / (1 << 20));
      link.ReportStep(metrics);
    };
    Marker started(fabric.device());
    for (int step = trainer.state().step + 1;; ++step) {
      if (!link.IsGranted(step)) report();
      const auto asked = std::chrono::steady_clock::now();
      const std::optional<StepOrder> order = link.AwaitGrant(step);
      if (!order) return;
      if (std::chrono::steady_clock::now() - asked > kPause) started = Marker(fabric.device());

      StepOutcome outcome = trainer.Step(started, order->evaluate);
      started = outcome.finished();
      report();
      unread = std::move(outcome);
      if (started.reached()) report();
      if (order->save) {
        saver.Save(step, trainer.state().samples, trainer.EntriesToSave(),
                   [&](v1::SaveResult result) {
                     if (!fabric.Healthy()) result.set_error(kBrokenStep);
                     link.ReportSave(result);
                   });
      }
    }
  }

  v1::AttemptSpec spec_;
  Backend& backend_;
  const BlockRegistry& registry_;
  std::mutex mutex_;
  Fabric* fabric_ = nullptr;
  bool aborted_ = false;
};

class TorchEngine final : public Engine {
 public:
  TorchEngine(std::unique_ptr<Backend> backend, BlockRegistry registry)
      : backend_(std::move(backend)), registry_(std::move(registry)) {}

  std::string device() const override { return backend_->device().str(); }

  std::vector<std::string> block_kinds() const override {
    const auto names = std::views::keys(registry_);
    return {names.begin(), names.end()};
  }

  std::unique_ptr<Attempt> NewAttempt(const v1::AttemptSpec& spec) override {
    return std::make_unique<TorchAttempt>(spec, *backend_, registry_);
  }

 private:
  std::unique_ptr<Backend> backend_;
  BlockRegistry registry_;
};

}  // namespace

EngineFactory TorchEngineFactory(BlockRegistry registry) {
  EngineFactory factory =
      [registry](const EngineOptions& options) -> absl::StatusOr<std::unique_ptr<Engine>> {
    absl::StatusOr<std::unique_ptr<Backend>> backend;
    if (const auto failure =
            Caught([&] { backend = OpenBackend(options.device, options.address); })) {
      return absl::FailedPreconditionError(
          absl::StrCat("--device ", options.device, ": ", failure->message()));
    }
    RETURN_IF_ERROR(backend.status());
    return std::make_unique<TorchEngine>(*std::move(backend), registry);
  };
  factory.add_commands = [registry = std::move(registry)](CommandLine& line) {
    AddWorkerCommands(line, registry);
  };
  return factory;
}

}  // namespace lockstep
