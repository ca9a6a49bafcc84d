// Runs a function as every rank of a layout: one thread each, connected by real groups.
#pragma once

#include <functional>
#include <memory>

#include "common/topology/shard_spec.h"
#include "gtest/gtest.h"
#include "worker/comm/fabric.h"

namespace lockstep {

struct RankOptions {
  CpuTransport transport = CpuTransport::kAuto;
  bool nccl_rules = true;  // See nccl_rules.h.
  // Optional: gives the backend that a rank uses in place of the usual one.
  std::function<std::unique_ptr<Backend>(std::unique_ptr<Backend> usual, int rank)> adapt;
};

// If ranks throw, so does this, with a cause rather than one of its echoes.
void RunRanks(const Layout& layout, const std::function<void(Fabric&)>& body,
              const RankOptions& options = {});

// Whether the shapes agree and |actual - expected| <= atol + rtol * |expected| everywhere.
::testing::AssertionResult IsClose(const at::Tensor& actual, const at::Tensor& expected,
                                   double atol, double rtol = 0);

// Normally distributed fp64 numbers, the same on every rank.
at::Tensor Noise(at::IntArrayRef shape, int seed);

// The box of a whole tensor, as a view.
at::Tensor BoxOf(const at::Tensor& whole, const Box& box);

}  // namespace lockstep
