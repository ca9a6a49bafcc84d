#include "tests/simulation/network.h"

#include <algorithm>
#include <utility>

namespace lockstep::simulation {

void Network::SetController(std::function<void(Event)> controller) {
  controller_ = std::move(controller);
  for (auto& [id, stream] : streams_) {
    stream.controller_listens = false;
    Break(id, 0.05, 0);
  }
}

ConnectionId Network::Connect(Listener listener) {
  if (!controller_) return 0;
  const auto id = static_cast<ConnectionId>(streams_.size() + 1);
  streams_[id].listener = std::move(listener);
  return id;
}

double Network::Arrival(double& after) {
  const bool late = world_.Befalls(world_.weather.late_message, "late message");
  return after = std::max(after, world_.time.now() + world_.time.Between(0, late ? 1 : 0.004));
}

void Network::SendReport(ConnectionId id, const v1::WorkerReport& report) {
  Stream& stream = streams_.at(id);
  if (stream.broken || world_.Befalls(world_.weather.lost_message, "lost report")) return;
  std::function<void()> deliver = [this, &stream, id, report] {
    if (stream.controller_listens) controller_(event::Report{id, report});
  };
  const double arrival = Arrival(stream.last_report_arrives);
  // Worse than gRPC: the copy may come after newer reports.
  if (world_.Befalls(world_.weather.repeated_message, "repeated report")) {
    world_.time.At(arrival + world_.time.Between(0, 1), deliver);
  }
  world_.time.At(arrival, std::move(deliver));
}

// An assignment is lost only with its stream, or to a later one that takes its place.
void Network::SendAssignment(ConnectionId id, v1::Assignment assignment) {
  Stream& stream = streams_.at(id);
  if (stream.broken) return;
  const int number = ++stream.assignments;
  world_.time.At(Arrival(stream.last_assignment_arrives),
                 [this, &stream, number, assignment = std::move(assignment)] {
                   if (!stream.worker_listens) return;
                   if (number < stream.assignments &&
                       world_.Befalls(4 * world_.weather.lost_message, "lost assignment")) {
                     return;
                   }
                   stream.listener.on_assignment(assignment);
                   if (world_.Befalls(world_.weather.repeated_message, "repeated assignment")) {
                     stream.listener.on_assignment(assignment);
                   }
                 });
}

void Network::Break(ConnectionId id, double worker_delay, double controller_delay) {
  Stream& stream = streams_.at(id);
  if (std::exchange(stream.broken, true)) return;
  world_.time.After(world_.time.Between(0, worker_delay), [&stream] {
    stream.worker_listens = false;
    stream.listener.on_closed();
  });
  world_.time.After(world_.time.Between(0, controller_delay), [this, &stream, id] {
    if (std::exchange(stream.controller_listens, false)) controller_(event::Disconnected{id});
  });
}

}  // namespace lockstep::simulation
