#include <algorithm>
#include <numeric>
#include <set>

#include "absl/strings/str_join.h"
#include "compiler/schedule/schedule.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse {
namespace {

constexpr double kSmallBytes = 512 * 1024;
constexpr double kHugeBytes = 64 << 20;
constexpr size_t kMaxSections = 24;
constexpr size_t kMaxPackedInstructions = 1024;
constexpr int kPackingLookahead = 64;

// An upper bound: sections often share symbols.
int CountArguments(const Dag& dag, const Lowered& lowered) {
  const Section& section = lowered.section;
  const auto scalars = std::ranges::count(section.body, Instr::Kind::kScalar, &Instr::kind);
  return static_cast<int>(lowered.buffers.size() + scalars) +
         (dag.hints.empty() ? 0 : section.rank());
}

class Packer {
 public:
  Packer(const Dag& dag, const Group& first, int max_arguments)
      : dag_(dag), first_(first), arguments_left_(max_arguments) {
    Take(first);
  }

  // Sections share their launch's resources, which suits small and pointwise ones. A large one is
  // not moved across a call or a product, since its result would take up memory all the while.
  bool TryAdding(const Group& group, bool across_call) {
    if (!CanShare(first_) || !CanShare(group) || !MayJoinProduct(group) ||
        (across_call && !IsSmall(group)) || sections_ == kMaxSections ||
        CountArguments(dag_, group.lowered) > arguments_left_ ||
        instructions_ + group.lowered.section.body.size() > kMaxPackedInstructions) {
      return false;
    }
    Take(group);
    return true;
  }

 private:
  static bool IsSmall(const Group& group) { return group.cost.bytes() <= kSmallBytes; }
  static bool CanShare(const Group& group) {
    if (HasSort(group.lowered.section)) return false;
    return IsSmall(group) || group.lowered.section.inner_axes() == 0;
  }

  // A product shares a launch only with those that read what it reads, as Q, K and V do. Others
  // gain nothing by it, and would make each layer's kernel differ from the next one's.
  bool MayJoinProduct(const Group& group) const {
    const Lowered &own = first_.lowered, &other = group.lowered;
    if (!HasDot(own.section) && !HasDot(other.section)) return true;
    return HasDot(own.section) && HasDot(other.section) &&
           std::ranges::find_first_of(own.owners, other.owners) != own.owners.end();
  }

  void Take(const Group& group) {
    ++sections_;
    instructions_ += group.lowered.section.body.size();
    arguments_left_ -= CountArguments(dag_, group.lowered);
  }

  const Dag& dag_;
  const Group& first_;
  int arguments_left_;
  size_t sections_ = 0, instructions_ = 0;
};

// For each group, the earliest place in the program of it or of anything that waits for it. Its own
// place is not enough, since fusion may have merged early work into a late group.
std::vector<int> Deadlines(const std::vector<Group>& groups) {
  std::vector<int> by_place(groups.size()), deadlines(groups.size(), -1);
  std::iota(by_place.begin(), by_place.end(), 0);
  std::ranges::sort(by_place, {}, [&](int group) { return groups[group].members.back(); });
  for (int first : by_place) {
    for (std::vector<int> pending = {first}; !pending.empty();) {
      const int group = pending.back();
      pending.pop_back();
      if (deadlines[group] >= 0) continue;
      deadlines[group] = groups[first].members.back();
      pending.insert(pending.end(), groups[group].after.begin(), groups[group].after.end());
    }
  }
  return deadlines;
}

}  // namespace

absl::StatusOr<std::vector<Batch>> OrderGroups(const Dag& dag, const std::vector<Group>& groups,
                                               const PlanOptions& options) {
  const std::vector<int> deadlines = Deadlines(groups);
  auto position = [&](int group) { return deadlines[group]; };
  auto is_call = [&](int group) { return dag[groups[group].members[0]].is_external(); };
  auto is_product = [&](int group) { return HasDot(groups[group].lowered.section); };
  auto runs_alone = [&](int group) {
    return is_call(group) || std::ranges::any_of(groups[group].members, [&](int id) {
             return options.refusals.unpacked.contains(dag[id].origin);
           });
  };
  auto is_huge = [&](int group) {
    return !is_call(group) && groups[group].cost.bytes() >= kHugeBytes;
  };
  std::vector<std::vector<int>> waiters(groups.size());
  std::vector<size_t> waiting_for(groups.size());
  std::set<std::pair<int, int>> ready;  // By position in the program.
  std::multiset<int> pending_calls, pending_products;
  for (int group = 0; group < std::ssize(groups); ++group) {
    for (int other : groups[group].after) waiters[other].push_back(group);
    waiting_for[group] = groups[group].after.size();
    if (waiting_for[group] == 0) ready.emplace(position(group), group);
    if (is_call(group)) pending_calls.insert(position(group));
    if (is_product(group)) pending_products.insert(position(group));
  }
  std::vector<Batch> batches;
  while (!ready.empty()) {
    Batch& batch = batches.emplace_back(1, ready.begin()->second);
    ready.erase(ready.begin());
    if (is_call(batch[0])) pending_calls.erase(pending_calls.find(position(batch[0])));
    if (!runs_alone(batch[0])) {
      Packer packer(dag, groups[batch[0]], options.device.max_arguments);
      auto it = ready.begin();
      for (int looked = 0; it != ready.end() && looked < kPackingLookahead; ++looked) {
        const auto passes = [&](const std::multiset<int>& pending) {
          return !pending.empty() && *pending.begin() < it->first;
        };
        const bool across_call =
            passes(pending_calls) || (!is_product(it->second) && passes(pending_products));
        const bool taken =
            !runs_alone(it->second) && packer.TryAdding(groups[it->second], across_call);
        if (taken) batch.push_back(it->second);
        it = taken ? ready.erase(it) : std::next(it);
      }
    }
    for (int group : batch) {
      if (is_product(group)) pending_products.erase(pending_products.find(position(group)));
      for (int waiter : waiters[group]) {
        if (--waiting_for[waiter] != 0) continue;
        // The only reader of a huge result goes next, so that several such are not alive at once.
        const bool frees = waiters[group].size() == 1 && is_huge(group) && is_huge(waiter) &&
                           (pending_calls.empty() || *pending_calls.begin() > position(waiter));
        ready.emplace(frees ? -1 : position(waiter), waiter);
      }
    }
  }
  if (std::ranges::count(waiting_for, 0) != std::ssize(groups))
    return Invalid("fusion made a cycle");
  return batches;
}

absl::Status Verify(const std::vector<Group>& groups, const std::vector<Batch>& batches) {
  std::vector<bool> ended(groups.size());
  for (const Batch& batch : batches) {
    for (int group : batch) {
      if (ended[group] ||
          !std::ranges::all_of(groups[group].after, [&](int g) -> bool { return ended[g]; })) {
        return Invalid("group ", group, " runs twice, or too early");
      }
    }
    for (int group : batch) ended[group] = true;
  }
  return absl::OkStatus();
}

std::string ToString(const std::vector<Batch>& batches) {
  std::string out;
  for (const Batch& batch : batches) {
    absl::StrAppend(&out, "  batch ", &batch - batches.data(), ": groups ",
                    absl::StrJoin(batch, " "), "\n");
  }
  return out;
}

}  // namespace crossfuse
