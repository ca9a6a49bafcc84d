// What `lockstep doctor` has found, and how it is printed. Units are SI.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "worker/kernels/verdict.h"

namespace lockstep {

struct LinkFigures {
  int ranks = 0;
  double latency = 0;  // Of an all-reduce of one number.
  // By operation, the bytes a second that one rank must have sent or received.
  std::map<std::string, double> bandwidth;
};

struct TrainingFigures {
  std::string precision;
  double parameters = 0;
  double tokens_per_second = 0;
  double mfu = 0;  // Zero if the device's peak is not known.
};

struct DoctorReport {
  struct Check {
    std::string name;
    std::string failure;  // Empty unless it failed.
    std::string skipped;  // Why this device cannot take it, if so.
  };

  std::string device;
  std::string device_name;
  int devices = 0;
  std::string backend;
  int threads = 0;
  int64_t memory_bytes = 0;
  std::map<std::string, std::string> versions;
  std::vector<KernelVerdict> kernels;
  // The rest is there if its check has run and passed.
  std::map<std::string, double> matmul_flops;  // By precision.
  std::optional<double> memory_bandwidth;
  std::optional<int64_t> baseline_memory_bytes;
  std::optional<LinkFigures> link;
  std::optional<double> parity_error;
  std::optional<TrainingFigures> training;
  std::map<std::string, double> precision_error;    // By precision.
  std::map<std::string, double> parallelism_error;  // By kind.
  std::map<std::string, double> recovery_seconds;   // By fault.
  std::vector<TrainingFigures> speed;
  std::vector<Check> checks;
};

std::string ToText(const DoctorReport& report);
std::string ToJson(const DoctorReport& report);

}  // namespace lockstep
