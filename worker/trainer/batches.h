// A data-parallel replica's part of a global batch, on its way to the device.
#pragma once

#include <cstdint>
#include <vector>

#include "lockstep/v1/job.pb.h"
#include "worker/data/dataset.h"
#include "worker/pipeline/interpreter.h"

namespace lockstep {

struct Batch {
  std::vector<BatchSlice> slices;
  // How many of its targets are not masked: an fp64 scalar on the device.
  at::Tensor targets;
};

// The global batch starts at `samples.begin`. Where it would pass `samples.end`, it is filled up
// with samples whose targets are all masked.
Batch ReadBatch(const v1::JobSpec& job, const Dataset& dataset, Range samples, int replica,
                c10::Device device);

}  // namespace lockstep
