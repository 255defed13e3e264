#include <algorithm>

#include "compiler/schedule/schedule.h"

namespace crossfuse {
namespace {

// Below this, asking the host for the memory costs more than it is worth.
constexpr double kMinBytes = 256 * 1024;

Expr LastOffset(const Layout& layout) {
  Expr last = 0;
  for (size_t d = 0; d < layout.sizes.size(); ++d)
    last = last + (layout.sizes[d] - 1) * layout.strides[d];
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
  GeneratedKernel& generated = std::get<GeneratedKernel>(launch.work);
  Kernel& kernel = generated.description;
  for (Section& section : kernel.sections) {
    for (Instr& instr : section.body) {
      if (instr.kind == Instr::Kind::kLoad) renumber(instr.ref);
    }
    for (Store& store : section.stores) renumber(store.buffer);
  }
  kernel.buffers[to].access = Access::kReadWrite;
  kernel.buffers.erase(kernel.buffers.begin() + from);
  launch.buffers.erase(launch.buffers.begin() + from);
  generated.bytes = Serialize(kernel);
}

// Changes the launch so that it finds the elements of `input` in a buffer that it writes, and no
// longer takes `input`. Returns the slot of that buffer, or -1 if none will do.
int Overwrite(const PlanDraft& draft, Launch& launch, int input) {
  const int buffer =
      static_cast<int>(std::ranges::find(launch.buffers, input) - launch.buffers.begin());
  if (!launch.kernel() || buffer == std::ssize(launch.buffers)) return -1;
  const Kernel& kernel = launch.kernel()->description;
  const Layout& old = draft.plan.slots[input].layout;
  for (const Section& section : kernel.sections) {
    for (const Store& store : section.stores) {
      const int slot = launch.buffers[store.buffer];
      const Layout& made = draft.plan.slots[slot].layout;
      if (draft.stored_whole[slot] && made.dtype == old.dtype &&
          LastOffset(made) == LastOffset(old) && Replaces(kernel, section, store, buffer)) {
        Redirect(launch, buffer, store.buffer);
        return slot;
      }
    }
  }
  return -1;
}

}  // namespace

void ReuseDonated(PlanDraft& draft, absl::Span<const int> donated) {
  Plan& plan = draft.plan;
  plan.donated.assign(donated.begin(), donated.end());
  std::vector<int> last = LastUses(plan), allocated_at(last.size());
  for (int i = 0; i < std::ssize(plan.steps); ++i) {
    if (const auto* view = std::get_if<step::View>(&plan.steps[i]))
      last[view->base] = std::max(last[view->base], last[view->slot]);
    if (const auto* allocate = std::get_if<step::Allocate>(&plan.steps[i]))
      allocated_at[allocate->slot] = i;
  }
  for (int input : donated) {
    if (last[input] == std::ssize(plan.steps) || draft.Bytes(input) < kMinBytes) continue;
    const auto* launch = std::get_if<step::Launch>(&plan.steps[last[input]]);
    const int slot = launch ? Overwrite(draft, plan.launches[launch->index], input) : -1;
    if (slot >= 0) plan.steps[allocated_at[slot]] = step::Reuse{slot, input};
  }
}

}  // namespace crossfuse
