#include "worker/models/registry.h"

#include <cmath>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace lockstep {

template <typename T>
T BlockOptions::Get(const std::string& key, std::optional<T> fallback, const char* expected) {
  asked_.insert(key);
  const auto found = values_.find(key);
  if (found == values_.end()) {
    if (fallback) return *std::move(fallback);
    throw std::invalid_argument(absl::StrCat("options.", key, " is required"));
  }
  if (const T* value = std::get_if<T>(&found->second)) return *value;
  throw std::invalid_argument(absl::StrCat("options.", key, " must be ", expected));
}

int BlockOptions::Size(const std::string& key, std::optional<int> fallback) {
  const double size = Number(key, fallback);
  if (size < 1 || size > kMaxSize || size != std::floor(size)) {
    throw std::invalid_argument(
        absl::StrCat("options.", key, " must be a whole number from 1 to ", kMaxSize));
  }
  return static_cast<int>(size);
}

double BlockOptions::Number(const std::string& key, std::optional<double> fallback) {
  return Get(key, fallback, "a number");
}

bool BlockOptions::Flag(const std::string& key, bool fallback) {
  return Get<bool>(key, fallback, "true or false");
}

std::string BlockOptions::Text(const std::string& key, std::optional<std::string> fallback) {
  return Get(key, std::move(fallback), "text");
}

void BlockOptions::CheckAllUsed() const {
  for (const auto& [key, value] : values_) {
    if (asked_.contains(key)) continue;
    throw std::invalid_argument(
        absl::StrCat("options.", key, " is unknown; this kind has ", absl::StrJoin(asked_, ", ")));
  }
}

}  // namespace lockstep
