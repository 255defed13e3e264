#include "runtime/memory_plan.h"

#include <algorithm>
#include <numeric>

namespace crossfuse {
namespace {

class MemoryPlanner {
 public:
  MemoryPlanner(const Plan& plan, absl::Span<const Step> steps, absl::Span<const Tensor> layouts,
                absl::Span<const BoundLaunch> launches)
      : plan_(plan),
        layouts_(layouts),
        launches_(launches),
        out_{.steps = {steps.begin(), steps.end()},
             .slots = std::vector<Placement>(layouts.size()),
             .workspaces = std::vector<Placement>(launches.size())} {}

  MemoryPlan Run(bool unbroken) {
    AllocateBeforeUpdating([&](int slot) { return plan_.slots[slot].visible; });
    Place();
    AllocateBeforeUpdating([](int) { return true; });
    if (unbroken) AllocateBeforeLaunches();
    FreeAfterLaunches();
    for (size_t slot = 0; slot < layouts_.size() + out_.arena_bytes.size(); ++slot) {
      const bool placed = slot < layouts_.size() && out_.slots[slot].arena >= 0;
      out_.owners.push_back(slot < plan_.inputs || placed ? -1 : out_.owner_count++);
    }
    return std::move(out_);
  }

 private:
  // Before an input is first overwritten, a run takes the memory that the steps up to the next call
  // will need, so that running out of it leaves the inputs as they were. That is not worth a higher
  // peak, which could itself be why memory runs out.
  void AllocateBeforeUpdating(absl::FunctionRef<bool(int slot)> is_early) {
    std::vector<Step>& steps = out_.steps;
    auto update = std::ranges::find_if(steps, [&](const Step& step) {
      const auto* launch = std::get_if<step::Launch>(&step);
      return launch && launches_[launch->index].updates;
    });
    if (update == steps.end()) return;
    const std::vector<Step> lazy = steps;
    const double peak = std::ranges::max(Profile(Lifetimes()));
    for (auto step = update; step != steps.end() && !std::holds_alternative<step::Call>(*step);
         ++step) {
      const auto* allocate = std::get_if<step::Allocate>(&*step);
      if (allocate && is_early(allocate->slot)) std::rotate(update++, step, step + 1);
    }
    if (std::ranges::max(Profile(Lifetimes())) > peak + SlackAbove(peak)) steps = lazy;
  }

  // Moves each allocation and view ahead of the launches before it, unless that raises the peak.
  void AllocateBeforeLaunches() {
    std::vector<Step>& steps = out_.steps;
    std::vector<double> held = Profile(Lifetimes());
    const double peak = std::ranges::max(held);
    int start = 0;  // Only launches and frees lie between this step and the one at hand.
    for (int i = 0; i < std::ssize(steps); ++i) {
      if (std::holds_alternative<step::Launch>(steps[i]) ||
          std::holds_alternative<step::Free>(steps[i])) {
        continue;
      }
      const auto* allocate = std::get_if<step::Allocate>(&steps[i]);
      const double bytes = allocate ? static_cast<double>(Bytes(allocate->slot)) : 0;
      const absl::Span<double> passed = absl::MakeSpan(held).subspan(start, i - start);
      const auto fits = [&](double before) { return before + bytes <= peak + SlackAbove(peak); };
      if ((!allocate && !std::holds_alternative<step::View>(steps[i])) ||
          !std::ranges::all_of(passed, fits)) {
        start = i + 1;
        continue;
      }
      for (double& before : passed) before += bytes;
      std::rotate(held.begin() + start, held.begin() + i, held.begin() + i + 1);
      std::rotate(steps.begin() + start, steps.begin() + i, steps.begin() + i + 1);
      ++start;
    }
  }

  // The bytes that are held during each step.
  std::vector<double> Profile(absl::Span<const Lifetime> lives) const {
    std::vector<double> held(out_.steps.size() + 1);
    for (const Lifetime& life : lives) {
      held[life.first] += static_cast<double>(life.bytes);
      held[life.last + 1] -= static_cast<double>(life.bytes);
    }
    std::partial_sum(held.begin(), held.end(), held.begin());
    return held;
  }

  // When offloading, only the device's memory counts.
  int64_t Bytes(int slot) const {
    if (slot >= std::ssize(layouts_)) return out_.arena_bytes[slot - layouts_.size()];
    return plan_.offloaded && plan_.slots[slot].visible ? 0 : layouts_[slot].span_bytes();
  }

  // For each slot that has memory which the run takes or lets go of. A view keeps its base alive.
  std::vector<Lifetime> Lifetimes() const {
    const int end = std::ssize(out_.steps) - 1;
    std::vector<Lifetime> lives(layouts_.size() + out_.arena_bytes.size(), {.last = end});
    std::vector<std::pair<int, int>> views;
    for (int input : plan_.donated) lives[input].bytes = Bytes(input);
    for (int i = 0; i <= end; ++i) {
      const Step& step = out_.steps[i];
      if (const auto* free = std::get_if<step::Free>(&step)) {
        lives[free->slot].last = i;
      } else if (const auto* view = std::get_if<step::View>(&step)) {
        views.emplace_back(view->slot, view->base);
      } else if (const auto* reuse = std::get_if<step::Reuse>(&step)) {
        views.emplace_back(reuse->slot, reuse->input);
      } else {
        ForEachSlot(plan_, step, [&](int slot, bool defines) {
          if (defines) lives[slot] = {i, end, Bytes(slot)};
        });
      }
    }
    for (auto view = views.rbegin(); view != views.rend(); ++view) {
      lives[view->second].last = std::max(lives[view->second].last, lives[view->first].last);
    }
    return lives;
  }

  void Place() {
    std::vector<Lifetime> lives = Lifetimes(), temporaries;
    std::vector<Placement*> places;
    std::vector<StepMemory> held(out_.steps.size());
    for (int i = 0; i < std::ssize(held); ++i) {
      const Step& step = out_.steps[i];
      if (const auto* allocate = std::get_if<step::Allocate>(&step)) {
        if (plan_.slots[allocate->slot].visible || lives[allocate->slot].bytes == 0) continue;
        temporaries.push_back(std::exchange(lives[allocate->slot], {}));
        places.push_back(&out_.slots[allocate->slot]);
      } else if (const auto* launch = std::get_if<step::Launch>(&step)) {
        const int64_t bytes = launches_[launch->index].usual.workspace_size;
        if (bytes == 0) continue;
        temporaries.push_back({i, i, bytes});
        places.push_back(&out_.workspaces[launch->index]);
      } else if (const auto* call = std::get_if<step::Call>(&step)) {
        held[i].unknown = !plan_.calls[call->index].pure && !plan_.offloaded;
      }
    }
    if (temporaries.empty()) return;
    const std::vector<double> others = Profile(lives);
    for (size_t i = 0; i < held.size(); ++i) {
      held[i].bytes = static_cast<int64_t>(std::clamp(others[i], 0.0, 0x1p62));
    }
    const ArenaLayout layout = PlaceInArenas(temporaries, held);
    for (size_t i = 0; i < places.size(); ++i) {
      *places[i] = layout.placements[i];
      places[i]->arena += std::ssize(layouts_);
    }
    ReplaceSteps(layout.arenas);
  }

  void ReplaceSteps(absl::Span<const Lifetime> arenas) {
    const std::vector<Step> old = std::exchange(out_.steps, {});
    std::vector<std::vector<int>> starting(old.size()), ending(old.size());
    for (const Lifetime& arena : arenas) {
      const int slot = static_cast<int>(layouts_.size() + out_.arena_bytes.size());
      out_.arena_bytes.push_back(arena.bytes);
      starting[arena.first].push_back(slot);
      ending[arena.last].push_back(slot);
    }
    for (size_t i = 0; i < old.size(); ++i) {
      const auto* allocate = std::get_if<step::Allocate>(&old[i]);
      const auto* free = std::get_if<step::Free>(&old[i]);
      const int slot = allocate ? allocate->slot : free ? free->slot : -1;
      for (int arena : starting[i]) out_.steps.push_back(step::Allocate{arena});
      if (slot < 0 || out_.slots[slot].arena < 0) out_.steps.push_back(old[i]);
      for (int arena : ending[i]) out_.steps.push_back(step::Free{arena});
    }
  }

  // A free can wait until memory is next taken, which leaves runs of launches unbroken.
  void FreeAfterLaunches() {
    const auto is_launch = [](const Step& s) { return std::holds_alternative<step::Launch>(s); };
    for (auto first = out_.steps.begin(); first != out_.steps.end();) {
      const auto end = std::find_if(first, out_.steps.end(), [&](const Step& step) {
        return !is_launch(step) && !std::holds_alternative<step::Free>(step);
      });
      std::stable_partition(first, end, is_launch);
      first = end + (end != out_.steps.end());
    }
  }

  const Plan& plan_;
  const absl::Span<const Tensor> layouts_;
  const absl::Span<const BoundLaunch> launches_;
  MemoryPlan out_;
};

}  // namespace

MemoryPlan PlanMemory(const Plan& plan, absl::Span<const Step> steps,
                      absl::Span<const Tensor> layouts, absl::Span<const BoundLaunch> launches,
                      bool unbroken) {
  return MemoryPlanner(plan, steps, layouts, launches).Run(unbroken);
}

}  // namespace crossfuse
