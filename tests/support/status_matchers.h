// Assertions on absl::Status and absl::StatusOr that print the error.
#pragma once

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/base/status_macros.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lockstep {

inline const absl::Status& StatusOf(const absl::Status& status) { return status; }

template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// EXPECT_THAT(Parse("x"), FailsWith(HasSubstr("line 1")));
MATCHER_P(FailsWith, message, "") {
  const absl::Status& status = StatusOf(arg);
  *result_listener << "whose status is " << status;
  return !status.ok() && ::testing::Value(std::string(status.message()), message);
}

}  // namespace lockstep

#define EXPECT_OK(...) EXPECT_EQ(::lockstep::StatusOf(__VA_ARGS__), absl::OkStatus())
#define ASSERT_OK(...) ASSERT_EQ(::lockstep::StatusOf(__VA_ARGS__), absl::OkStatus())

#define ASSERT_OK_AND_ASSIGN(target, ...)                \
  auto LOCKSTEP_JOIN(result_, __LINE__) = (__VA_ARGS__); \
  ASSERT_OK(LOCKSTEP_JOIN(result_, __LINE__));           \
  target = *std::move(LOCKSTEP_JOIN(result_, __LINE__))
