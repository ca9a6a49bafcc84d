// Hashes that never change between builds or machines. Initial weights, the order of samples and
// random streams all derive from them, so changing one changes what every seed trains.
#pragma once

#include <cstdint>
#include <string_view>

namespace lockstep {

// The `index`th output of a SplitMix64 generator whose state starts at `key`.
constexpr uint64_t Hash(uint64_t key, uint64_t index) {
  uint64_t x = key + (index + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

constexpr uint64_t Hash(uint64_t key, std::string_view text) {
  key = Hash(key, text.size());
  for (const char c : text) key = Hash(key, static_cast<unsigned char>(c));
  return key;
}

// Maps a hash to [0, 1).
constexpr double ToUnitInterval(uint64_t hash) { return static_cast<double>(hash >> 11) * 0x1p-53; }

}  // namespace lockstep
