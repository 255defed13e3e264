#include "compiler/overwrite.h"

#include <algorithm>

namespace crossfuse {
namespace {

// Below this, asking the host for the memory costs more than it is worth.
constexpr double kMinBytes = 256 * 1024;

Expr LastOffset(const DagNode& node) {
  Expr last = 0;
  for (int d = 0; d < node.rank(); ++d) last = last + (node.shape[d] - 1) * node.strides[d];
  return last;
}

bool Loads(const Instr& instr, int buffer) {
  return instr.kind == Instr::Kind::kLoad && instr.ref == buffer;
}

// Whether each element of `input` is loaded only by the position that makes this store to it.
bool Replaces(const Kernel& kernel, const Section& home, const Store& store, int input) {
  if (store.scope != Store::Scope::kElement || !store.guard.empty() ||
      kernel.buffers[store.buffer].access != Access::kWrite) {
    return false;
  }
  for (const Section& section : kernel.sections) {
    for (const Instr& instr : section.body) {
      if (Loads(instr, input) && (&section != &home || instr.index != store.index)) return false;
    }
  }
  return true;
}

void Redirect(Launch& launch, int from, int to) {
  const auto renumber = [&](int32_t& buffer) {
    if (buffer == from) buffer = to;
    buffer -= buffer > from;
  };
  Kernel& kernel = launch.kernel;
  for (Section& section : kernel.sections) {
    for (Instr& instr : section.body) {
      if (instr.kind == Instr::Kind::kLoad) renumber(instr.ref);
    }
    for (Store& store : section.stores) renumber(store.buffer);
  }
  kernel.buffers[to].access = Access::kReadWrite;
  kernel.buffers.erase(kernel.buffers.begin() + from);
  launch.buffers.erase(launch.buffers.begin() + from);
  launch.bytes = Serialize(kernel);
}

}  // namespace

int OverwriteInput(const Plan& plan, Launch& launch, int input) {
  const int old_node = plan.slots[launch.buffers[input]].node;
  if (plan.dag.Bytes(old_node) < kMinBytes) return -1;
  const DagNode& old = plan.dag[old_node];
  for (const Section& section : launch.kernel.sections) {
    for (const Store& store : section.stores) {
      const int slot = launch.buffers[store.buffer];
      const DagNode& made = plan.dag[plan.slots[slot].node];
      // The others are filled by several stores, or have memory already.
      const bool written_once = !made.only_in_memory() && made.kind != NodeKind::kScatter;
      if (written_once && made.dtype == old.dtype && LastOffset(made) == LastOffset(old) &&
          Replaces(launch.kernel, section, store, input)) {
        Redirect(launch, input, store.buffer);
        return slot;
      }
    }
  }
  return -1;
}

}  // namespace crossfuse
