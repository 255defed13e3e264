// A profiler's view of a run: see Host::tracer.
#pragma once

#include <string>
#include <vector>

#include "crossfuse/host.h"

namespace crossfuse {

struct TimedLaunch;

// Where a launch came from. A saved model's launches do not know.
struct LaunchOrigin {
  std::vector<int> nodes;  // The graph's nodes that it computes, in part or whole, ascending.
  std::string boundary;    // Why it was not fused with the launch that feeds it, if one does.
};

// A traced run starts each launch by itself, and never as part of a replay.
class Tracer {
 public:
  virtual ~Tracer() = default;

  // These bracket each launch on the run's own thread, perhaps while the host is blocking.
  virtual void BeginLaunch(const LaunchInfo&, const LaunchOrigin&) {}
  virtual void EndLaunch() {}
  // Unless this is null, a Program first times each launch as autotuning would, and adds it here.
  // It repeats the launch on the run's own operands, with weights as cold as the whole run leaves
  // them. The run's results are the usual ones.
  virtual std::vector<TimedLaunch>* timings() { return nullptr; }
};

}  // namespace crossfuse
