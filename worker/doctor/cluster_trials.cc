#include "worker/doctor/cluster_trials.h"

#include <array>
#include <csignal>
#include <fstream>
#include <functional>
#include <stdexcept>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace lockstep {
namespace {

constexpr int kRanks = 2;
constexpr int kEndless = 1'000'000;

// The texts are the insides of YAML mappings.
struct TinyJob {
  std::string parallelism;
  int experts = 0;
  int steps = 4;
  bool deterministic = false;
  std::string checkpoint;

  std::string Yaml() const {
    return absl::StrFormat(R"(
model:
  llama: {vocab_size: 256, hidden_size: 128, intermediate_size: 256, num_hidden_layers: 4,
          num_attention_heads: 4, num_key_value_heads: 2, num_local_experts: %d}
data: {train: [{path: squares.txt}], sequence_length: 32, cache_directory: tokens}
parallelism: {%s}
training: {steps: %d, global_batch_size: 4, deterministic: %v}
checkpoint: {%s}
)",
                           experts, parallelism, steps, deterministic, checkpoint);
  }
};

struct Layout {
  const char* name;
  const char* parallelism;
  int experts = 0;
};

constexpr auto kLayouts = std::to_array<Layout>({
    {"dp", "dp: 2"},
    {"zero", "dp: 2, zero_stage: 1"},
    {"tp", "tp: 2"},
    {"sequence", "tp: 2, sequence_parallel: true"},
    {"1f1b", "pp: 2, schedule: 1f1b"},
    {"interleaved", "pp: 2, schedule: interleaved"},
    {"zbv", "pp: 2, schedule: zbv"},
    {"ep", "dp: 2, ep: 2", 4},
});

struct Fault {
  const char* name;
  int signal;
  int rank;  // Rank 0 takes the rendezvous store with it.
  const char* parallelism;
};

constexpr auto kFaults = std::to_array<Fault>({
    {"killed", SIGKILL, 0, "dp: 2, zero_stage: 1"},
    {"frozen", SIGSTOP, 1, "tp: 2"},
});

void WriteText(const TrialCluster& cluster) {
  std::ofstream text(cluster.folder() / "squares.txt");
  for (int n = 0; n < 10'000; ++n) text << n << " squared is " << n * n << ".\n";
}

Steps Train(TrialCluster& cluster, const TinyJob& job) {
  const std::string id = cluster.Submit(job.Yaml());
  const v1::Job ended = cluster.Await(
      id, "the last step", [](const v1::Job& now) { return now.state() == v1::Job::SUCCEEDED; });
  for (const v1::JobEvent& event : ended.events()) {
    if (event.kind() != v1::JobEvent::KIND_RESTARTED) continue;
    throw std::runtime_error("the job restarted without a fault: " + event.message());
  }
  return cluster.Metrics(id);
}

double Survive(TrialCluster& cluster, const Fault& fault) {
  TinyJob job = {.parallelism = fault.parallelism,
                 .steps = kEndless,
                 .deterministic = true,
                 .checkpoint = absl::StrCat("every_steps: 10, keep: 2, directory: ", fault.name)};
  const std::string id = cluster.Submit(job.Yaml());
  const v1::Job before = cluster.Await(
      id, "a checkpoint", [](const v1::Job& now) { return !now.checkpoints().empty(); });
  const std::string victim = before.ranks(fault.rank).worker();
  cluster.Strike(victim, fault.signal);
  const v1::Job restarted = cluster.Await(
      id, "a restart", [&](const v1::Job& now) { return now.restarts() > before.restarts(); });
  const v1::Job after =
      cluster.Await(id, "a checkpoint after the restart", [&](const v1::Job& now) {
        return now.state() == v1::Job::RUNNING && !now.checkpoints().empty() &&
               now.checkpoints().rbegin()->step() > restarted.step();
      });
  cluster.Cancel(id);
  for (const v1::JobEvent& event : after.events()) {
    if (event.kind() == v1::JobEvent::KIND_RESTARTED &&
        !absl::StrContains(event.message(), victim)) {
      throw std::runtime_error(
          absl::StrCat("only ", victim, " was at fault, but: ", event.message()));
    }
  }
  cluster.Replace(victim);

  const Steps steps = cluster.Metrics(id);
  job.steps = static_cast<int>(steps.size());
  job.checkpoint = "";
  CompareSteps(steps, Train(cluster, job), /*tolerance=*/0, "without the fault");
  return after.lost_seconds();
}

double Naming(const std::string& name, const std::function<double()>& trial) {
  try {
    return trial();
  } catch (const std::exception& error) {
    throw std::runtime_error(absl::StrCat(name, ": ", error.what()));
  }
}

}  // namespace

std::map<std::string, double> TryParallelism(const TrialDevices& devices) {
  TrialCluster cluster(devices, kRanks);
  WriteText(cluster);
  std::map<int, Steps> alone;  // By the number of experts.
  std::map<std::string, double> errors;
  for (const Layout& layout : kLayouts) {
    Steps& expected = alone[layout.experts];
    if (expected.empty()) expected = Train(cluster, {.experts = layout.experts});
    errors[layout.name] = Naming(absl::StrCat("with {", layout.parallelism, "}"), [&] {
      return CompareSteps(Train(cluster, {layout.parallelism, layout.experts}), expected,
                          kFp32Tolerance, "on one rank");
    });
  }
  return errors;
}

std::map<std::string, double> TryRecovery(const TrialDevices& devices) {
  TrialCluster cluster(devices, kRanks + 1);
  WriteText(cluster);
  std::map<std::string, double> seconds;
  for (const Fault& fault : kFaults) {
    seconds[fault.name] = Naming(absl::StrCat("with rank ", fault.rank, " ", fault.name),
                                 [&] { return Survive(cluster, fault); });
  }
  return seconds;
}

}  // namespace lockstep
