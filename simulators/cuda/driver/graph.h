// Graphs, whether captured or built node by node, and their executable forms.

#pragma once

#include "driver/state.h"

namespace crossfuse::cudasim {

// Its argument tells whether it may start before the kernel that it follows has ended.
using GraphWork = std::function<void(bool starts_early)>;

struct Graph {
  struct Node {
    std::vector<int> after;
    GraphWork run;
    bool starts_early = false;  // One of its edges is programmatic.
    CUgraphNode handle = nullptr;
  };

  Context* context = nullptr;  // Null until it has a node.
  std::vector<Node> nodes;
};

struct GraphExec {
  Context* context = nullptr;
  CUgraph source = nullptr;
  // In the order in which they run. A launch shares them, so an update first makes a copy.
  std::shared_ptr<std::vector<Graph::Node>> nodes;
  SyncPoint last_launch;
};

// Checks a kernel node as a launch is checked, and copies its parameters. It is in api_launch.cc.
GraphWork KernelWork(const CUDA_KERNEL_NODE_PARAMS& node, Context*& context);

}  // namespace crossfuse::cudasim
