#include "worker/doctor/report.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/log.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

using Json = nlohmann::ordered_json;

std::string InBillions(const std::map<std::string, double>& rates) {
  return absl::StrJoin(rates, ", ", [](std::string* text, const auto& entry) {
    absl::StrAppendFormat(text, "%s %.1f", entry.first, entry.second / 1e9);
  });
}

std::string Errors(const std::map<std::string, double>& errors) {
  return absl::StrJoin(errors, ", ", [](std::string* text, const auto& entry) {
    absl::StrAppendFormat(text, "%s %.0e", entry.first, entry.second);
  });
}

std::string Describe(const TrainingFigures& training) {
  return absl::StrFormat("%.0f tokens/s for a Llama of %.1fM parameters in %s; MFU %s",
                         training.tokens_per_second, training.parameters / 1e6, training.precision,
                         training.mfu > 0 ? absl::StrFormat("%.0f%%", 100 * training.mfu)
                                          : "unknown, as is this device's peak");
}

void AddFigures(const TrainingFigures& training, Json& json) {
  json["parameters"] = static_cast<int64_t>(training.parameters);
  json["tokens_per_second"] = training.tokens_per_second;
  if (training.mfu > 0) json["mfu"] = training.mfu;
}

}  // namespace

std::string ToText(const DoctorReport& report) {
  std::string text;
  const auto line = [&](std::string_view label, const std::string& value) {
    absl::StrAppendFormat(&text, "%-17s%s\n", label, Printable(value));
  };
  if (!report.device.empty()) {
    line("Device", absl::StrFormat("%s (%s), %.1f GiB; threads: %d; devices: %d", report.device,
                                   report.device_name, report.memory_bytes / 0x1p30, report.threads,
                                   report.devices));
  }
  line("Versions", absl::StrJoin(report.versions, ", ", absl::PairFormatter(" ")));
  std::map<std::string, std::vector<std::string>> kernels;
  for (const KernelVerdict& kernel : report.kernels)
    kernels[kernel.implementation].push_back(kernel.name);
  for (const auto& [implementation, names] : kernels) {
    line("Kernels", absl::StrCat(implementation, ": ", absl::StrJoin(names, ", ")));
  }
  if (report.memory_bandwidth && report.baseline_memory_bytes) {
    line("Memory",
         absl::StrFormat("%.1f GB/s; a worker needs %.0f MiB besides its model",
                         *report.memory_bandwidth / 1e9, *report.baseline_memory_bytes / 0x1p20));
  }
  if (!report.matmul_flops.empty()) {
    line("Matrix products", "GFLOP/s: " + InBillions(report.matmul_flops));
  }
  if (report.link) {
    line("Collectives", absl::StrFormat("%d ranks over %s; latency %.1f us", report.link->ranks,
                                        report.backend, report.link->latency * 1e6));
    line("", "GB/s: " + InBillions(report.link->bandwidth));
  }
  if (report.parity_error) {
    line("Parity", absl::StrFormat("losses and gradient norms within %.1e of one CPU rank's",
                                   *report.parity_error));
  }
  if (report.training) line("Training", Describe(*report.training));
  if (!report.precision_error.empty()) {
    line("Precisions", "off the CPU's by: " + Errors(report.precision_error));
  }
  if (!report.parallelism_error.empty()) {
    line("Parallelism", "off one rank's by: " + Errors(report.parallelism_error));
  }
  for (const auto& [fault, seconds] : report.recovery_seconds) {
    line("Recovery", absl::StrFormat("a %s rank cost %.1f s, and changed no loss", fault, seconds));
  }
  for (const TrainingFigures& training : report.speed) line("Speed", Describe(training));
  for (const auto& [name, failure, skipped] : report.checks) {
    if (!skipped.empty()) line("Skipped", absl::StrCat(name, ": ", skipped));
  }
  line("Checks", absl::StrJoin(report.checks, ", ", [](std::string* checks, const auto& check) {
         const char* verdict = check.skipped.empty() ? " ok" : " skipped";
         absl::StrAppend(checks, check.name, check.failure.empty() ? verdict : " FAILED");
       }));
  return text;
}

std::string ToJson(const DoctorReport& report) {
  Json json;
  json["ok"] =
      std::ranges::all_of(report.checks, &std::string::empty, &DoctorReport::Check::failure);
  json["device"] = report.device;
  json["device_name"] = Printable(report.device_name);
  json["devices"] = report.devices;
  json["backend"] = report.backend;
  json["threads"] = report.threads;
  json["memory_bytes"] = report.memory_bytes;
  json["versions"] = report.versions;
  for (const KernelVerdict& kernel : report.kernels) {
    json["kernels"][kernel.name] = {{"implementation", kernel.implementation},
                                    {"error", kernel.error}};
  }
  if (!report.matmul_flops.empty()) json["matmul_flops"] = report.matmul_flops;
  if (report.memory_bandwidth) json["memory_bandwidth"] = *report.memory_bandwidth;
  if (report.baseline_memory_bytes) json["baseline_memory_bytes"] = *report.baseline_memory_bytes;
  if (report.link) {
    json["link_ranks"] = report.link->ranks;
    json["link_bandwidth"] = report.link->bandwidth.at("all_reduce");
    json["link_latency"] = report.link->latency;
    json["collective_bandwidth"] = report.link->bandwidth;
  }
  if (report.parity_error) json["parity_error"] = *report.parity_error;
  if (report.training) {
    json["precision"] = report.training->precision;
    AddFigures(*report.training, json);
  }
  if (!report.precision_error.empty()) json["precision_error"] = report.precision_error;
  if (!report.parallelism_error.empty()) json["parallelism_error"] = report.parallelism_error;
  if (!report.recovery_seconds.empty()) json["recovery_seconds"] = report.recovery_seconds;
  for (const TrainingFigures& training : report.speed) {
    AddFigures(training, json["speed"][training.precision]);
  }
  for (const auto& [name, failure, skipped] : report.checks) {
    const std::string verdict = skipped.empty() ? "ok" : "skipped: " + skipped;
    json["checks"][name] = Printable(failure.empty() ? verdict : failure);
  }
  return json.dump(2) + "\n";
}

}  // namespace lockstep
