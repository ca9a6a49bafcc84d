// Early returns for functions that give absl::Status or absl::StatusOr.
#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define RETURN_IF_ERROR(expression)                                         \
  do {                                                                      \
    if (absl::Status status_ = (expression); !status_.ok()) return status_; \
  } while (false)

#define LOCKSTEP_JOIN_INNER(a, b) a##b
#define LOCKSTEP_JOIN(a, b) LOCKSTEP_JOIN_INNER(a, b)

// ASSIGN_OR_RETURN(const int port, ParsePort(text));
#define ASSIGN_OR_RETURN(target, ...) \
  LOCKSTEP_ASSIGN_OR_RETURN(LOCKSTEP_JOIN(result_, __LINE__), target, __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses): `result` and `target` are declarations.
#define LOCKSTEP_ASSIGN_OR_RETURN(result, target, ...) \
  auto result = (__VA_ARGS__);                         \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
