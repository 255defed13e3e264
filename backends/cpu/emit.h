// Generates a section's functions.
#pragma once

#include "plan.h"
#include "target.h"

namespace llvm {
class Module;
}

namespace crossfuse::cpu {

// Adds a PhaseFunction called PhaseName(section, i) for each phase i of the plan.
void EmitSection(llvm::Module& module, const Target& target, const Plan& plan, int section);

}  // namespace crossfuse::cpu
