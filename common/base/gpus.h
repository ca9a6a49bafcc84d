// Counts GPUs without loading their driver.
#pragma once

#include <filesystem>

namespace lockstep {

// How many GPUs a process here can use. `visible` is CUDA_VISIBLE_DEVICES, or null if that is
// unset.
int CountGpus(const char* visible, const std::filesystem::path& devices = "/dev");

}  // namespace lockstep
