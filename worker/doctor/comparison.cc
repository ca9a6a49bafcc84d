#include "worker/doctor/comparison.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "absl/strings/str_format.h"

namespace lockstep {

double CompareSteps(const Steps& found, const Steps& expected, double tolerance,
                    std::string_view where) {
  if (found.empty() || found.size() != expected.size()) {
    throw std::runtime_error(
        absl::StrFormat("there are %d steps, but %d %s", found.size(), expected.size(), where));
  }
  double largest = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    const auto compare = [&](const char* what, double value, double wanted) {
      const double error = std::abs(value / wanted - 1);
      if (std::isnan(error) || error > tolerance) {
        throw std::runtime_error(absl::StrFormat("the %s of step %d is %.9g, but %.9g %s", what,
                                                 found[i].step(), value, wanted, where));
      }
      largest = std::max(largest, error);
    };
    compare("loss", found[i].loss(), expected[i].loss());
    compare("gradient norm", found[i].grad_norm(), expected[i].grad_norm());
  }
  return largest;
}

}  // namespace lockstep
