// Serves a Program's calls from the plans and variants of a Precompiled.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "crossfuse/internal/precompiled.h"
#include "jit/signature.h"
#include "runtime/bound_plan.h"

namespace crossfuse {

// The layouts of all inputs, at these values of the graph's symbols.
std::vector<Tensor> InputsAt(const Graph& graph, absl::Span<const int64_t> sizes,
                             absl::Span<const Tensor> fixed);
// What is known of the devices when such a plan is made.
Capabilities CapabilitiesFor(const PrecompiledPlan& plan, const Plugin& plugin,
                             const std::string& target);
// Whether general variants are valid for it.
bool HasNoEmptyAxis(const BoundLaunch& launch);

class PrecompiledPlans {
 public:
  PrecompiledPlans(const Graph& graph, const SignatureClassifier& classifier, Device& device,
                   const CompileOptions& options);

  // The plan is loaded. It is null if none serves the call.
  absl::StatusOr<std::shared_ptr<const BoundPlan>> Bind(absl::Span<const int64_t> symbols,
                                                        absl::Span<const Tensor> inputs,
                                                        bool replay) const;

 private:
  struct Entry {
    const PrecompiledPlan* saved;
    Specialization made_for;
    mutable std::shared_ptr<const CompiledPlan> made;  // When a call first needs it.
  };

  absl::StatusOr<std::shared_ptr<const CompiledPlan>> Make(const Entry& entry) const;

  const Graph& graph_;
  const SignatureClassifier& classifier_;
  Device& device_;
  const CompileOptions& options_;
  std::vector<Entry> entries_;
  mutable std::mutex mutex_;
};

}  // namespace crossfuse
