#include <algorithm>
#include <numeric>
#include <ranges>

#include "compiler/schedule/schedule.h"
#include "crossfuse/device_api/analysis.h"

namespace crossfuse {
namespace {

constexpr int kMaxMoves = 8;  // Each takes a walk over the plan.

// Steps that do nothing but make fresh results from their operands, and so may run later.
struct Movable {
  int first, last;
  std::vector<int> operands, results;  // Slots.
};

// A product that ends at this step, with the steps that allocate all that it writes.
std::optional<Movable> ProductAt(const Plan& plan, int i, const Launch& launch) {
  const GeneratedKernel* kernel = launch.kernel();
  if (kernel &&
      (!kernel->checks.empty() || std::ranges::none_of(kernel->description.sections, HasDot))) {
    return std::nullopt;
  }
  Movable work{i, i};
  for (; work.first > 0; --work.first) {
    const auto* allocate = std::get_if<step::Allocate>(&plan.steps[work.first - 1]);
    if (!allocate || std::ranges::count(launch.buffers, allocate->slot) == 0) break;
    work.results.push_back(allocate->slot);
  }
  for (int buffer = 0; buffer < std::ssize(launch.buffers); ++buffer) {
    const int slot = launch.buffers[buffer];
    if (std::ranges::count(work.results, slot) > 0) continue;
    if (launch.Writes(buffer)) return std::nullopt;
    work.operands.push_back(slot);
  }
  return work;
}

// The pure call or the product that ends at this step, if one does.
std::optional<Movable> MovableAt(const Plan& plan, int i) {
  if (const auto* launch = std::get_if<step::Launch>(&plan.steps[i])) {
    return ProductAt(plan, i, plan.launches[launch->index]);
  }
  const auto* step = std::get_if<step::Call>(&plan.steps[i]);
  if (!step || !plan.calls[step->index].pure) return std::nullopt;
  Movable work{i, i, plan.calls[step->index].operands, plan.calls[step->index].results};
  std::erase(work.results, -1);
  return work;
}

// How much memory a plan holds during each step, counting only what it can give back.
class MemoryProfile {
 public:
  MemoryProfile(const PlanDraft& draft, absl::Span<const int> donated)
      : plan_(draft.plan),
        end_(static_cast<int>(plan_.steps.size())),
        last_(LastUses(plan_)),
        first_read_(last_.size(), end_),
        owner_(last_.size()),
        bytes_(last_.size()),
        fresh_(end_ + 1),
        live_(end_ + 2) {
    std::iota(owner_.begin(), owner_.end(), 0);
    for (int input : donated) live_[0] += bytes_[input] = draft.Bytes(input);
    for (int i = 0; i < end_; ++i) {
      const auto* view = std::get_if<step::View>(&plan_.steps[i]);
      const std::optional<Movable>& work = movable_.emplace_back(MovableAt(plan_, i));
      ForEachSlot(plan_, plan_.steps[i], [&](int slot, bool defines) {
        if (!defines) {
          if (work && std::ranges::count(work->results, slot) > 0) return;
          first_read_[slot] = std::min(first_read_[slot], i);
        } else if (view) {
          owner_[slot] = view->base;
          last_[view->base] = std::max(last_[view->base], last_[slot]);
        } else {
          fresh_[i] += bytes_[slot] = draft.Bytes(slot);
        }
      });
      live_[i] += fresh_[i];
    }
    for (size_t slot = 0; slot < last_.size(); ++slot) live_[last_[slot] + 1] -= bytes_[slot];
    std::partial_sum(live_.begin(), live_.end(), live_.begin());
  }

  // Some work, and the step before which it should go instead. Nothing if no move helps.
  std::optional<std::pair<Movable, int>> FindMove() const {
    // The highest step that a move could lower. A higher launch may yet write over a donated input.
    int peak = -1;
    for (int i = 0, reach = -1; i < end_; ++i) {
      reach = std::max(reach, Deadline(i));
      if (reach > i && (peak < 0 || live_[i] > live_[peak])) peak = i;
    }
    // Of the results that only lie in memory at the peak, the largest is put off.
    int from = -1;
    for (int i = 0; i <= peak; ++i) {
      if (Deadline(i) > peak && (from < 0 || Made(i) > Made(from))) from = i;
    }
    if (from < 0) return std::nullopt;
    std::vector<int> operands;
    for (int slot : movable_[from]->operands) {
      if (std::ranges::count(operands, owner_[slot]) == 0) operands.push_back(owner_[slot]);
    }
    std::optional<std::pair<Movable, int>> best;
    double lowest = live_[peak], passed = 0;  // The highest step that the work has moved past.
    for (int to = from + 1, deadline = Deadline(from); to <= deadline; ++to) {
      double held = live_[to];  // The operands now have to last until the work.
      for (int slot : operands) held += last_[slot] < to ? bytes_[slot] : 0;
      const double height = std::max(passed, held - fresh_[to]);
      if (to > peak && height < lowest) {
        lowest = height;
        best.emplace(*movable_[from], to);
      }
      passed = std::max(passed, held - Made(from));
      if (to < end_ && MayOverwrite(plan_.steps[to], operands)) break;
    }
    return best;
  }

 private:
  // The bytes of the results of the work that ends at this step.
  double Made(int i) const {
    double bytes = 0;
    for (int slot : movable_[i]->results) bytes += bytes_[slot];
    return bytes;
  }

  // The first step that needs a result of this one, or -1 if this one cannot move.
  int Deadline(int i) const {
    if (!movable_[i]) return -1;
    int deadline = end_;
    for (int slot : movable_[i]->results) {
      deadline = std::min({deadline, first_read_[slot], last_[slot]});
    }
    return deadline;
  }

  bool MayOverwrite(const Step& step, const std::vector<int>& slots) const {
    const auto* own = std::get_if<step::Launch>(&step);
    if (!own) return false;
    const Launch& launch = plan_.launches[own->index];
    for (int i = 0; i < std::ssize(launch.buffers); ++i) {
      if (launch.Writes(i) && std::ranges::count(slots, launch.buffers[i]) > 0) return true;
    }
    return false;
  }

  const Plan& plan_;
  const int end_;
  // For each slot. A view has no bytes, and keeps its owner alive.
  std::vector<int> last_, first_read_, owner_;
  std::vector<double> bytes_;
  // For each step, and for the end: the bytes that it gives memory to, and all that are alive.
  std::vector<double> fresh_, live_;
  std::vector<std::optional<Movable>> movable_;  // For each step.
};

}  // namespace

void PostponeCalls(PlanDraft& draft, absl::Span<const int> donated) {
  const auto moves_at = [&](int i) { return MovableAt(draft.plan, i).has_value(); };
  if (std::ranges::none_of(std::views::iota(0, static_cast<int>(draft.plan.steps.size())),
                           moves_at))
    return;
  const auto steps = draft.plan.steps.begin();
  for (int moves = 0; moves < kMaxMoves; ++moves) {
    const auto move = MemoryProfile(draft, donated).FindMove();
    if (!move) return;
    const auto& [work, to] = *move;
    std::rotate(steps + work.first, steps + work.last + 1, steps + to);
  }
}

}  // namespace crossfuse
