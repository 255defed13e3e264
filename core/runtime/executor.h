// Runs the steps of a bound plan.
#pragma once

#include <vector>

#include "crossfuse/program.h"
#include "runtime/bound_plan.h"

namespace crossfuse {

// Brackets work for Host::BeginBlocking.
class Blocking {
 public:
  explicit Blocking(Host& host) : host_(host) { host_.BeginBlocking(); }
  ~Blocking() { host_.EndBlocking(); }
  Blocking(const Blocking&) = delete;

 private:
  Host& host_;
};

// With `offload`, the caller's tensors are in host memory and the device's kernels cannot reach it.
absl::StatusOr<std::vector<Tensor>> Execute(const BoundPlan& bound, const Arguments& arguments,
                                            Device& device, bool offload, Host& host);

}  // namespace crossfuse
