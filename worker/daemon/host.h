// What a worker can find out about the machine that it runs on.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

std::string HostName();

// Whether a numeric address is one that this machine can listen on.
bool IsOwnAddress(const std::string& host);

// The cores that this process may run on, in ascending order.
std::vector<int> AllowedCores();

// As in `0-3,8`.
std::string FormatCoreSet(const std::vector<int>& cores);

// The tightest CPU quota of this process's control groups (version 1 or 2), in cores and at least
// one. `root` is where /proc and /sys are.
std::optional<int> CoreQuota(const std::filesystem::path& root = "/");

}  // namespace lockstep
