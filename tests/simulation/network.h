// The simulated streams between workers and the controller. Like gRPC's, a stream keeps the order
// of what it delivers, and its two ends learn at different times that it has broken.
#pragma once

#include <functional>
#include <map>

#include "controller/core/events.h"
#include "tests/simulation/world.h"

namespace lockstep::simulation {

class Network {
 public:
  // A worker's end.
  struct Listener {
    std::function<void(const v1::Assignment&)> on_assignment;
    std::function<void()> on_closed;
  };

  explicit Network(World& world) : world_(world) {}

  // Null while the controller is down, which breaks every stream.
  void SetController(std::function<void(Event)> controller);
  // Zero if the controller is down.
  ConnectionId Connect(Listener listener);
  void SendReport(ConnectionId id, const v1::WorkerReport& report);
  void SendAssignment(ConnectionId id, v1::Assignment assignment);
  // Each end notices within its delay, and receives until then.
  void Break(ConnectionId id, double worker_delay, double controller_delay);

 private:
  struct Stream {
    Listener listener;
    bool broken = false;
    bool worker_listens = true;
    bool controller_listens = true;
    double last_report_arrives = 0;
    double last_assignment_arrives = 0;
    int assignments = 0;
  };

  double Arrival(double& after);

  World& world_;
  std::function<void(Event)> controller_;
  std::map<ConnectionId, Stream> streams_;
};

}  // namespace lockstep::simulation
