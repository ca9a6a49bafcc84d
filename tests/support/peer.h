// Runs Python of the peer environment, where the libraries are that tests compare with. The test
// needs `env_inherit = ["LOCKSTEP_PEER_ENV"]`, and its scripts among its `data`.
#pragma once

#include <string>
#include <vector>

namespace lockstep {

// `python -m MODULE ARGUMENT...`, for a module such as `tests.hub.download`.
std::vector<std::string> PeerCommand(const std::string& module,
                                     const std::vector<std::string>& arguments);

// Runs that, and gives its standard output. Throws, which fails the test, unless it succeeds.
std::string RunPeer(const std::string& module, const std::vector<std::string>& arguments);

}  // namespace lockstep
