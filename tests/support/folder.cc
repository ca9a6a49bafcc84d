#include "tests/support/folder.h"

#include <cstdlib>
#include <filesystem>
#include <stdexcept>

#include "gtest/gtest.h"

namespace lockstep {

std::string NewFolder() {
  std::string path = std::filesystem::path(::testing::TempDir()) / "XXXXXX";
  if (mkdtemp(path.data()) == nullptr) throw std::runtime_error("cannot make " + path);
  return path;
}

}  // namespace lockstep
