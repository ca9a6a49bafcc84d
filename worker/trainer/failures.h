// Turns an attempt's exceptions into failures, by whether another attempt would meet them again.
#pragma once

#include <functional>
#include <optional>

#include "lockstep/v1/attempt.pb.h"

namespace lockstep {

// Nothing if `function` returns.
std::optional<v1::Failure> Caught(const std::function<void()>& function);

}  // namespace lockstep
