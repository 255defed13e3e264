// Entry points for graphs.

#include <algorithm>

#include "driver/capture.h"
#include "driver/settings.h"

namespace crossfuse::cudasim {
namespace {

using Nodes = std::vector<Graph::Node>;

// Of the nodes that are ready the newest goes first, which is the order least likely to hide a
// missing dependency.
Nodes Linearize(const Graph& graph) {
  std::vector<std::vector<int>> successors(graph.nodes.size());
  std::vector<int> waits, ready;
  for (int i = 0; i < graph.nodes.size(); ++i) {
    for (int earlier : graph.nodes[i].after) successors[earlier].push_back(i);
    if (waits.emplace_back(graph.nodes[i].after.size()) == 0) ready.push_back(i);
  }
  Nodes ordered;
  while (!ready.empty()) {
    const auto newest = std::ranges::max_element(ready);
    const int node = *newest;
    ready.erase(newest);
    ordered.push_back(graph.nodes[node]);
    for (int later : successors[node]) {
      if (--waits[later] == 0) ready.push_back(later);
    }
  }
  if (ordered.size() != graph.nodes.size()) Fail(CUDA_ERROR_INVALID_VALUE, "the graph has a cycle");
  return ordered;
}

int PositionOf(CUgraphNode handle, const Nodes& nodes) {
  const auto found = std::ranges::find(nodes, handle, &Graph::Node::handle);
  if (handle == nullptr || found == nodes.end()) {
    Fail(CUDA_ERROR_INVALID_VALUE, "%p is not a node of the graph", handle);
  }
  return static_cast<int>(found - nodes.begin());
}

void AddEdge(const Nodes& nodes, CUgraphNode from, Graph::Node& to) {
  const int earlier = PositionOf(from, nodes);
  if (from == to.handle || std::ranges::count(to.after, earlier) > 0) {
    Fail(CUDA_ERROR_INVALID_VALUE, "the edge exists already, or joins a node to itself");
  }
  to.after.push_back(earlier);
}

// Returns whether the edge is programmatic.
bool CheckEdge(const CUgraphEdgeData& edge) {
  if (edge.to_port != 0 || std::ranges::count(edge.reserved, 0) != std::ssize(edge.reserved)) {
    Fail(CUDA_ERROR_INVALID_VALUE, "an edge's to_port and reserved bytes must be zero");
  }
  if (edge.type == CU_GRAPH_DEPENDENCY_TYPE_DEFAULT &&
      edge.from_port == CU_GRAPH_KERNEL_NODE_PORT_DEFAULT) {
    return false;
  }
  if (edge.from_port == CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER) {
    Fail(CUDA_ERROR_NOT_SUPPORTED, "edges of launch order are not simulated");
  }
  if (edge.type != CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC ||
      edge.from_port != CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC) {
    Fail(CUDA_ERROR_INVALID_VALUE, "an edge of type %d cannot leave port %d", edge.type,
         edge.from_port);
  }
  if (TheDriver().model.architecture < 90) {
    Fail(CUDA_ERROR_NOT_SUPPORTED, "programmatic dependent launch begins with sm_90");
  }
  return true;
}

}  // namespace

extern "C" {

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
  return Call(__func__, [&] {
    if (flags != 0) Fail(CUDA_ERROR_INVALID_VALUE, "the flags must be zero");
    CUgraph& result = Required(graph);
    result = TheDriver().graphs.Add({});
  });
}

CUresult cuGraphAddKernelNode(CUgraphNode* handle, CUgraph graph_handle, const CUgraphNode* after,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS* parameters) {
  return Call(__func__, [&] {
    Required(handle);
    Graph& graph = TheDriver().graphs[graph_handle];
    Context* context = nullptr;
    Graph::Node node{.run = KernelWork(Required(parameters), context),
                     .handle = reinterpret_cast<CUgraphNode>(simulator::NextHandle())};
    if (graph.context != nullptr && graph.context != context) {
      Fail(CUDA_ERROR_NOT_SUPPORTED, "a graph of several devices is not simulated");
    }
    for (size_t i = 0; i < count; ++i) AddEdge(graph.nodes, (&Required(after))[i], node);
    graph.context = context;
    *handle = graph.nodes.emplace_back(std::move(node)).handle;
  });
}

CUresult cuGraphAddDependencies(CUgraph handle, const CUgraphNode* from, const CUgraphNode* to,
                                const CUgraphEdgeData* edges, size_t count) {
  return Call(__func__, [&] {
    Nodes& nodes = TheDriver().graphs[handle].nodes;
    for (size_t i = 0; i < count; ++i) {
      const bool programmatic = edges != nullptr && CheckEdge(edges[i]);
      Graph::Node& later = nodes[PositionOf((&Required(to))[i], nodes)];
      AddEdge(nodes, (&Required(from))[i], later);
      later.starts_early |= programmatic;
    }
  });
}

CUresult cuGraphGetNodes(CUgraph handle, CUgraphNode* nodes, size_t* count) {
  return Call(__func__, [&] {
    if (nodes != nullptr) Fail(CUDA_ERROR_NOT_SUPPORTED, "only the number of nodes is simulated");
    Required(count) = TheDriver().graphs[handle].nodes.size();
  });
}

CUresult cuGraphDestroy(CUgraph handle) {
  return Call(__func__, [&] { TheDriver().graphs.Remove(handle); });
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph handle, unsigned long long flags) {
  return Call(__func__, [&] {
    Required(executable);
    // These two change nothing in a graph that allocates nothing.
    if (flags & ~(CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH |
                  CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY)) {
      Fail(CUDA_ERROR_INVALID_VALUE, "unsupported flags %llu", flags);
    }
    const Graph& graph = TheDriver().graphs[handle];
    Context& context = graph.context != nullptr ? Usable(*graph.context) : CurrentContext();
    *executable =
        TheDriver().graph_execs.Add({&context, handle, std::make_shared<Nodes>(Linearize(graph))});
  });
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec handle, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* parameters) {
  if (IsIdle()) return CUDA_SUCCESS;
  return Call(__func__, [&] {
    GraphExec& executable = TheDriver().graph_execs[handle];
    PositionOf(node, TheDriver().graphs[executable.source].nodes);  // The original must keep it.
    const int position = PositionOf(node, *executable.nodes);
    Context* context = nullptr;
    GraphWork work = KernelWork(Required(parameters), context);
    if (context != executable.context) {
      Fail(CUDA_ERROR_INVALID_VALUE, "a node's function cannot change its context");
    }
    if (executable.nodes.use_count() > 1) {
      executable.nodes = std::make_shared<Nodes>(*executable.nodes);
    }
    (*executable.nodes)[position].run = std::move(work);
  });
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream_handle) {
  if (IsIdle()) return CUDA_SUCCESS;
  return Call(__func__, [&] {
    GraphExec& executable = TheDriver().graph_execs[handle];
    const std::shared_ptr<Stream> stream = FindStream(stream_handle);
    if (stream->context != executable.context) {
      Fail(CUDA_ERROR_INVALID_VALUE, "the graph and the stream belong to different contexts");
    }
    RequireNotCapturing(*stream, "the launch of a graph");
    std::vector<SyncPoint> after;
    if (executable.last_launch.stream != nullptr) after.push_back(executable.last_launch);
    const auto replay = [nodes = executable.nodes] {
      for (const Graph::Node& node : *nodes) node.run(node.starts_early);
    };
    Enqueue(stream, replay, std::move(after));
    executable.last_launch = End(stream);
  });
}

CUresult cuGraphExecDestroy(CUgraphExec handle) {
  return Call(__func__, [&] { TheDriver().graph_execs.Remove(handle); });
}

}  // extern "C"
}  // namespace crossfuse::cudasim
