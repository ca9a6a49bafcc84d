#include "worker/pipeline/local_model.h"

#include <algorithm>
#include <set>
#include <stdexcept>

namespace lockstep {
namespace {

Block Build(const ModelGraph::Node& node, const BuildContext& build) {
  try {
    return node.block.build(build);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument("block " + node.name + ": " + error.what());
  }
}

// Other ranks trust the declarations, so sharing that isn't declared would depend on the layout.
void CheckSharing(const ModelGraph::Node& node, const std::vector<Parameter*>& parameters,
                  std::map<const Parameter*, bool>& may_be_shared) {
  const std::vector<std::string>& declared = node.block.shared_parameters;
  for (const std::string& name : declared) {
    if (std::ranges::find(parameters, name, &Parameter::name) == parameters.end()) {
      throw std::invalid_argument("block " + node.name + " shares " + name +
                                  " but does not use it");
    }
  }
  for (const Parameter* parameter : parameters) {
    const bool shared = std::ranges::find(declared, parameter->name()) != declared.end();
    const auto [earlier, first] = may_be_shared.emplace(parameter, shared);
    if (!first && !(shared && earlier->second)) {
      throw std::invalid_argument("block " + node.name + " and another both use " +
                                  parameter->name() + ", so both must list it as shared");
    }
  }
}

}  // namespace

LocalModel::LocalModel(const ModelGraph& graph, const Plan& plan, int rank,
                       const BuildContext& build)
    : graph_(&graph),
      tp_(build.tp),
      device_(build.store->tensor_options().device()),
      nodes_(graph.nodes().size()) {
  std::map<const Parameter*, bool> may_be_shared;
  for (const Stage& stage : plan.stages) {
    for (const int index : stage.nodes) {
      Node& node = nodes_[index];
      node.rank = stage.rank;
      if (stage.rank != rank) continue;
      node.block = Build(graph.nodes()[index], build);
      node.parameters = build.store->TakeRequested();
      CheckSharing(graph.nodes()[index], node.parameters, may_be_shared);
    }
  }
}

std::map<std::string, std::vector<int>> LocalModel::RanksOfSharedParameters() const {
  std::map<std::string, std::set<int>> holders;
  for (size_t i = 0; i < nodes_.size(); ++i) {
    for (const std::string& name : graph_->nodes()[i].block.shared_parameters) {
      holders[name].insert(nodes_[i].rank);
    }
  }
  std::map<std::string, std::vector<int>> listed;
  for (const auto& [name, ranks] : holders) listed[name].assign(ranks.begin(), ranks.end());
  return listed;
}

}  // namespace lockstep
