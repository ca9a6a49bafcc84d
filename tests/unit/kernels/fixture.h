// Runs each test on every table that the program has, in each way that it can be run.
#pragma once

#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"
#include "gtest/gtest.h"

namespace lockstep {

struct KernelSetting {
  std::string name;
  at::TensorOptions options;  // The device and dtype, which choose the table.
  std::function<void()> apply = [] {};
};

inline void PrintTo(const KernelSetting& setting, std::ostream* out) { *out << setting.name; }

// Each test program defines these.
std::vector<KernelSetting> KernelSettings();

class Tables : public ::testing::TestWithParam<KernelSetting> {
 protected:
  Tables() { GetParam().apply(); }
};

inline std::string NameOfSetting(const ::testing::TestParamInfo<KernelSetting>& info) {
  return info.param.name + "_" + c10::toString(info.param.options.dtype().toScalarType());
}

// Within `roundings` of the last place of the largest element, in the dtype of `actual`. For fp32,
// whose sums add to the error, that is taken as 1e-5.
::testing::AssertionResult Matches(const at::Tensor& actual, const at::Tensor& expected,
                                   double roundings = 1);

}  // namespace lockstep
