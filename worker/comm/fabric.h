// The connections of one rank in one attempt: the rendezvous, and the groups made through it.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/topology/mesh.h"
#include "worker/comm/backend.h"
#include "worker/comm/communicator.h"

namespace lockstep {

class AddressInUseError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Fabric {
 public:
  // `key` is the same for the ranks of an attempt, and differs from that of any other.
  Fabric(Backend& backend, const Mesh& mesh, int rank, std::string key);
  ~Fabric();

  // Rank 0 binds the rendezvous address before the others join, and learns the port if it asked for
  // port 0. Throws AddressInUseError.
  int Listen(const std::string& host, int port);
  // Waits for all ranks and connects the groups of the mesh.
  void Join(const std::string& host, int port);

  const Mesh& mesh() const { return mesh_; }
  int rank() const { return rank_; }
  const Backend& backend() const { return backend_; }
  c10::Device device() const { return backend_.device(); }

  Communicator& Group(Axis axis) { return Group(mesh_.Group(axis, rank_)); }
  // `ranks` ascend and include this one. They all ask for their new groups in the same order.
  Communicator& Group(const std::vector<int>& ranks);

  // Makes every present and future wait throw CommunicationError. Safe from any thread.
  void Abort();
  // On a GPU, an operation that fails or is aborted just ends, and leaves garbage. Results count
  // only if this still holds once the device has produced them. Safe from any thread.
  bool Healthy();

 private:
  struct Rendezvous;

  // Waits, abortably, until `count` ranks have come to `name`.
  void Meet(const std::string& name, int count);

  Backend& backend_;
  Mesh mesh_;
  int rank_;
  std::string key_;
  std::unique_ptr<Rendezvous> rendezvous_;
  std::atomic<bool> aborted_ = false;
  std::mutex mutex_;  // Guards changes to groups_ against other threads.
  std::map<std::vector<int>, std::unique_ptr<Communicator>> groups_;
};

}  // namespace lockstep
