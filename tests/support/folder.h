// Scratch space for tests.
#pragma once

#include <string>

namespace lockstep {

// A new, empty folder within the test's own. Throws if it cannot be made.
std::string NewFolder();

}  // namespace lockstep
