// The compiler: from a graph, and what is known of one call's arguments, to a host plan.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/graph.h"
#include "plan/plan.h"

namespace crossfuse {

// The facts about a call's arguments that a plan may rely on, in the plan's own symbols.
struct Signature {
  std::vector<Expr> symbols;               // What each of the graph's symbols stands for.
  std::vector<std::vector<Expr>> strides;  // Of each input.

  Expr Translate(const Expr& in_graph_symbols) const;

  friend bool operator==(const Signature&, const Signature&) = default;
  template <typename H>
  friend H AbslHashValue(H state, const Signature& signature) {
    return H::combine(std::move(state), signature.symbols, signature.strides);
  }
};

struct Specialization {
  Signature signature;
  std::vector<int64_t> values;  // Of the plan's symbols, in this call.
};

// Where a launch came from. The runtime needs none of it.
struct LaunchNotes {
  std::vector<Value> nodes;  // The graph's nodes that it computes, in part or whole, ascending.
  std::string boundary;      // Why it was not fused with the launch that feeds it, if one does.
};

// The graph's nodes that were in launches which the device refused, by what to avoid next time.
struct Refusals {
  std::set<int> no_library;  // Generate a kernel for it.
  std::set<int> to_library;  // For the tuner: use the library if it suits, whatever the rule says.
  std::set<int> unpacked;    // Give its section a launch of its own.
  std::set<int> unchained;   // Let no dot feed another: store attention's scores, and a norm.
  std::set<int> expanded;    // Write a product as a sum of products, and a sort as merges.
  std::set<int> unfused;     // Give it a launch of its own.

  // Takes the launch one step apart, and leaves the rest of the graph as it is.
  void Add(const Launch& launch, const LaunchNotes& notes);

  friend bool operator==(const Refusals&, const Refusals&) = default;
  template <typename H>
  friend H AbslHashValue(H state, const Refusals& r) {
    return H::combine(std::move(state), r.no_library, r.to_library, r.unpacked, r.unchained,
                      r.expanded, r.unfused);
  }
};

struct PlanOptions {
  Capabilities device;
  Numerics numerics;
  bool offload = false;      // The caller's tensors are where the device cannot reach them.
  std::vector<int> donated;  // As in CompileOptions.
  Refusals refusals;
  bool verify = false;  // Check the IR after each pass. Kernels are always checked.
  std::function<void(absl::string_view)> dump;  // If set, it is shown the IR after each pass.
};

struct CompiledPlan {
  Plan plan;
  std::vector<LaunchNotes> notes;  // For each launch.
};

absl::StatusOr<CompiledPlan> Compile(const Graph& graph, const Specialization& specialization,
                                     const PlanOptions& options);

}  // namespace crossfuse
