// Generates the loops of a section, as one function for each phase.
#pragma once

#include "schedule/loop_nest.h"
#include "schedule/target.h"

namespace llvm {
class Module;
}

namespace crossfuse::cpu {

// Adds a PhaseFunction called PhaseName(routine, i) for each phase i of the nest.
void EmitPhases(llvm::Module& module, const Target& target, const LoopNest& nest, int routine);

}  // namespace crossfuse::cpu
