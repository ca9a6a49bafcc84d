#include "common/layout/hardware.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/json/json.h"
#include "google/protobuf/struct.pb.h"

namespace lockstep {
namespace {

constexpr double kMib = 1 << 20;
constexpr double kGib = 1 << 30;

// The SXM models with 80 GB, eight to a host, with one InfiniBand port each.
Hardware H100() {
  return {.name = "H100",
          .accelerator = true,
          .memory_bytes = 79 * kGib,
          .runtime_bytes = 3 * kGib,
          .fp32_flops = kReach * 67e12,
          .bf16_flops = kReach * 989e12,
          .fp16_flops = kReach * 989e12,
          .memory_bandwidth = kReach * 3.35e12,
          .operation_seconds = 5e-6,
          .devices_per_host = 8,
          .host_link = {kReach * 450e9, 5e-6},
          .network = {kReach * 50e9, 15e-6}};
}

Hardware A100() {
  Hardware a100 = H100();
  a100.name = "A100";
  a100.fp32_flops = kReach * 19.5e12;
  a100.bf16_flops = a100.fp16_flops = kReach * 312e12;
  a100.memory_bandwidth = kReach * 2.039e12;
  a100.host_link.bandwidth = kReach * 300e9;
  a100.network.bandwidth = kReach * 25e9;
  return a100;
}

// One core with AVX2, shared memory within its host and 10 Gbit/s Ethernet beyond.
Hardware Cpu() {
  return {.name = "CPU",
          .memory_bytes = 16 * kGib,
          .runtime_bytes = 150 * kMib,
          .fp32_flops = 70e9,
          .bf16_flops = 35e9,
          .fp16_flops = 35e9,
          .memory_bandwidth = 15e9,
          .operation_seconds = 5e-6,
          .devices_per_host = 64,
          .host_link = {4e9, 10e-6},
          .network = {1e9, 500e-6}};
}

// Reads the members of a JSON object, and remembers the first that is at fault.
class Figures {
 public:
  Figures(const google::protobuf::Struct& object, std::string prefix, absl::Status& status)
      : object_(object), prefix_(std::move(prefix)), status_(status) {}

  const google::protobuf::Value& operator[](const std::string& key) const {
    const auto found = object_.fields().find(key);
    return found == object_.fields().end() ? google::protobuf::Value::default_instance()
                                           : found->second;
  }

  // Leaves `figure` alone if it was not measured, which is shown by null, zero or its absence.
  void Read(const std::string& key, double& figure) const {
    constexpr double kLeast = 1e-12;
    constexpr double kMost = 1e21;
    const google::protobuf::Value& value = (*this)[key];
    if (value.has_null_value() || value.kind_case() == google::protobuf::Value::KIND_NOT_SET)
      return;
    if (value.has_number_value() && value.number_value() == 0) return;
    if (value.number_value() >= kLeast && value.number_value() <= kMost) {
      figure = value.number_value();
      return;
    }
    status_.Update(absl::InvalidArgumentError(
        absl::StrCat(prefix_, key, ": must be a number from ", kLeast, " to ", kMost)));
  }

 private:
  const google::protobuf::Struct& object_;
  std::string prefix_;
  absl::Status& status_;
};

}  // namespace

std::optional<Hardware> HardwarePreset(std::string_view name) {
  for (Hardware preset : {H100(), A100(), Cpu()}) {
    if (absl::EqualsIgnoreCase(name, preset.name)) return preset;
  }
  return std::nullopt;
}

Hardware HardwareLike(std::string_view device_name, bool accelerator) {
  const bool hopper =
      absl::StrContains(device_name, "H100") || absl::StrContains(device_name, "H200");
  Hardware hardware = !accelerator ? Cpu() : hopper ? H100() : A100();
  if (!device_name.empty()) hardware.name = device_name;
  return hardware;
}

absl::StatusOr<Hardware> MeasuredHardware(std::string_view json) {
  google::protobuf::Struct object;
  absl::Status status;
  const Figures report(object, "", status);
  if (!google::protobuf::json::JsonStringToMessage(json, &object).ok() ||
      !report["device"].has_string_value() || !report["matmul_flops"].has_struct_value()) {
    return absl::InvalidArgumentError(
        "it is not the output of `lockstep doctor --json`, which has `device` and `matmul_flops`");
  }
  Hardware hardware = HardwareLike(report["device_name"].string_value(),
                                   report["backend"].string_value() == "nccl");
  const Figures flops(report["matmul_flops"].struct_value(), "matmul_flops.", status);
  flops.Read("fp32", hardware.fp32_flops);
  flops.Read("bf16", hardware.bf16_flops);
  flops.Read("fp16", hardware.fp16_flops);
  report.Read("memory_bytes", hardware.memory_bytes);
  report.Read("baseline_memory_bytes", hardware.runtime_bytes);
  report.Read("memory_bandwidth", hardware.memory_bandwidth);
  report.Read("link_bandwidth", hardware.host_link.bandwidth);
  report.Read("link_latency", hardware.host_link.latency);
  if (hardware.accelerator) {
    double devices = hardware.devices_per_host;
    report.Read("devices", devices);
    hardware.devices_per_host = static_cast<int>(std::clamp(devices, 1.0, 1024.0));
  }
  if (!status.ok()) return status;
  return hardware;
}

}  // namespace lockstep
