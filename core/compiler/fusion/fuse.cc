#include "compiler/fusion/fuse.h"

#include <algorithm>
#include <iterator>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "compiler/fusion/roots.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse {
namespace {

constexpr int kMaxRounds = 8;
// These keep fusion close to linear in the size of the graph.
constexpr size_t kSiblingWindow = 8;
constexpr size_t kMaxCycleSearch = 2048;
constexpr size_t kMaxRecomputingGroups = 6;
constexpr size_t kMaxRecomputingNodes = 256;
// Each reshape that is computed again may double the size of an index.
constexpr int kMaxRecomputingComplexity = 1024;

using Ids = std::vector<int>;  // Ascending and distinct.

void Insert(Ids& ids, int id) {
  const auto at = std::ranges::lower_bound(ids, id);
  if (at == ids.end() || *at != id) ids.insert(at, id);
}

// Of its largest index or condition.
int Complexity(const Section& section) {
  int most = 0;
  for (const Instr& instr : section.body) {
    most = std::max(most, instr.index.complexity());
    for (const Expr& condition : instr.guard) most = std::max(most, condition.complexity());
  }
  return most;
}

// Whether it has plain products, and rows or columns as well.
bool ReducesProduct(const Section& section) {
  const auto ends_chain = [&](const Stage& stage) { return stage.axes & section.inner_axes(); };
  return HasDot(section) && std::ranges::none_of(section.stages, ends_chain) &&
         (section.inner_axes() != 0 || !std::ranges::all_of(section.stages, &Stage::is_dot));
}

// A group is named by one of its members, and is empty once it has been merged into another.
class Fuser {
 public:
  Fuser(const Dag& dag, const PlanOptions& options, const std::set<int>& stored_scores)
      : dag_(dag),
        max_arguments_(options.device.max_arguments),
        contraction_stages_(options.device.contraction_stages),
        unfused_(options.refusals.unfused),
        is_root_(ChooseRoots(dag, options, FindChains(dag, stored_scores),
                             FindNorms(dag, options.device.contraction_norm_rows, stored_scores))),
        loads_(dag.size()),
        readers_(dag.size()),
        before_(dag.size()),
        after_(dag.size()),
        group_of_(dag.size(), -1),
        groups_(dag.size()),
        order_(dag.size()),
        version_(dag.size()) {}

  // Gives each root a group. Only one that computes scores or a norm can fail, and their products'
  // origins are then added to `stored_scores`.
  absl::Status Start(std::set<int>& stored_scores) {
    Connect();
    const size_t before = stored_scores.size();
    std::vector<bool> failed(dag_.size());
    absl::Status status;
    for (int id = 0; id < dag_.size(); ++id) {
      if (!is_root_[id]) continue;
      absl::StatusOr<Group> group = Build({id});
      failed[id] = !group.ok();
      status.Update(group.status());
      if (group.ok()) groups_[id] = *std::move(group);
    }
    for (int id = 0; id < dag_.size(); ++id) {
      if (IsScores(id) && std::ranges::any_of(readers_[id], [&](int r) { return failed[r]; })) {
        stored_scores.insert(dag_[id].origin);
      }
    }
    for (int id = 0; id < dag_.size() && stored_scores.size() == before; ++id) {
      if (failed[id]) stored_scores.insert(dag_[id].origin);
    }
    return status;
  }

  std::vector<Group> Run() {
    MergeAll(/*may_add_sweeps=*/false);
    MergeAll(/*may_add_sweeps=*/true);
    bool dropped = false;
    for (int id = dag_.size() - 1; id >= 0; --id) dropped |= TryRecomputing(id);
    if (dropped) MergeAll(/*may_add_sweeps=*/true);
    return Collect();
  }

 private:
  bool IsExternal(int id) const { return dag_[id].is_external(); }
  bool IsScores(int id) const { return dag_[id].is<ir::Contract>() && !is_root_[id]; }
  bool IsUnfused(int id) const { return unfused_.contains(dag_[id].origin); }

  // The roots and external nodes that fill the memory from which this node is loaded.
  Ids Writers(int id) const {
    const DagNode& source = dag_[dag_.Source(id)];
    if (!source.only_in_memory() || source.is_external()) return {dag_.Source(id)};
    Ids writers;
    for (Value operand : source.operands) Insert(writers, operand.id);
    return writers;
  }

  void Order(int first, int second) {
    Insert(before_[second], first);
    Insert(after_[first], second);
  }

  void AddLoad(int reader, int loaded) {
    Insert(loads_[reader], loaded);
    Insert(readers_[loaded], reader);
    for (int writer : Writers(loaded)) Order(writer, reader);
  }

  void Connect() {
    int last_external = -1;
    for (int id = 0; id < dag_.size(); ++id) {
      if (!is_root_[id] && !IsExternal(id)) continue;
      group_of_[id] = order_[id] = id;
      groups_[id].members = {id};
      absl::flat_hash_set<int> seen;
      for (Ids pending = {id}; !pending.empty();) {
        const DagNode& node = dag_[pending.back()];
        pending.pop_back();
        for (Value operand : node.is_external() ? node.operands : ComputedFrom(node)) {
          if (is_root_[operand.id] || dag_[operand].only_in_memory()) {
            AddLoad(id, operand.id);
          } else if (seen.insert(operand.id).second) {
            pending.push_back(operand.id);
            // Roots that compute the same scores are siblings, as if they loaded them.
            if (IsScores(operand.id)) Insert(readers_[operand.id], id);
          }
        }
      }
      if (dag_[id].is<ir::Scatter>()) {
        const int old = dag_.Source(dag_[id].operands[0].id);
        Order(old, id);
        if (dag_[id].target().valid()) overwriter_[old] = id;
      }
      // Fusion keeps even pure calls in order, so that it moves no work far from its place.
      if (IsExternal(id) && last_external >= 0) Order(last_external, id);
      if (IsExternal(id)) last_external = id;
    }
    for (const auto& [input, store] : dag_.updates) overwriter_.try_emplace(input.id, store.id);
    for (int id = 0; id < dag_.size(); ++id) {
      if (const auto it = overwriter_.find(dag_.Source(id)); it != overwriter_.end()) {
        for (int reader : readers_[id]) Order(reader, it->second);
      }
    }
  }

  Ids Neighbours(int group, const std::vector<Ids>& edges) const {
    Ids found;
    for (int member : groups_[group].members) {
      for (int other : edges[member]) {
        if (group_of_[other] != group && group_of_[other] >= 0) Insert(found, group_of_[other]);
      }
    }
    return found;
  }

  absl::StatusOr<Group> Build(Ids members) const {
    Ids stored;
    for (int id : members) {
      auto outside = [&](int reader) { return !std::ranges::binary_search(members, reader); };
      if (dag_[id].must_be_stored() || std::ranges::any_of(readers_[id], outside))
        stored.push_back(id);
    }
    XF_ASSIGN_OR_RETURN(Lowered lowered, Lower(dag_, is_root_, members, stored));
    // Half is left for symbols and scalars where there are any.
    const int share = dag_.hints.empty() ? max_arguments_ * 7 / 8 : max_arguments_ / 2;
    if (members.size() > 1 && std::ssize(lowered.buffers) > share) {
      return absl::FailedPreconditionError("the kernel would have too many arguments");
    }
    if (members.size() > 1 && !contraction_stages_ && ReducesProduct(lowered.section)) {
      return absl::FailedPreconditionError("the device takes no reduction after a product");
    }
    const Cost cost = EstimateCost(dag_, lowered);
    return Group{std::move(members), std::move(lowered), cost};
  }

  struct Candidate {
    double bytes;
    int first, second;  // Roots.
    bool feeds;
  };

  std::vector<Candidate> FindCandidates() const {
    std::vector<Candidate> candidates;
    for (int id = 0; id < dag_.size(); ++id) {
      const double bytes = dag_.Bytes(id);
      Ids recent;
      for (int reader : readers_[id]) {
        if (IsExternal(reader) || group_of_[reader] == group_of_[id]) continue;
        if (is_root_[id]) candidates.push_back({2 * bytes, id, reader, true});
        if (std::ranges::count(recent, group_of_[reader], [&](int r) { return group_of_[r]; }))
          continue;
        // Sharing a sliver of their reads is no reason to tie two kernels together.
        if (bytes * 8 < groups_[group_of_[reader]].cost.bytes_read) continue;
        for (int sibling : recent) candidates.push_back({bytes, sibling, reader, false});
        recent.push_back(reader);
        if (recent.size() > kSiblingWindow) recent.erase(recent.begin());
      }
    }
    std::ranges::stable_sort(candidates, {},
                             [](const Candidate& c) { return std::pair(-c.bytes, c.second); });
    return candidates;
  }

  // Why two groups were not merged.
  struct Obstacle {
    std::string reason;
    bool temporary = false;  // It holds only until merges may add sweeps.
  };

  // A merge that makes a long row be read again saves little, and would stand in the way of one
  // that shares a sweep. So those wait. So does a product's operand, which is computed only once if
  // it can join the work before it.
  void MergeAll(bool may_add_sweeps) {
    for (int round = 0, merged = 1; merged > 0 && round < kMaxRounds; ++round) {
      merged = 0;
      for (const Candidate& candidate : FindCandidates()) {
        const int a = group_of_[candidate.first], b = group_of_[candidate.second];
        if (a == b || IsUnfused(a) || IsUnfused(b)) continue;
        const bool is_operand = candidate.feeds && dag_[candidate.second].is<ir::Contract>();
        if (is_operand && !may_add_sweeps) continue;
        const auto [it, fresh] =
            deferred_.try_emplace({std::min(a, b), std::max(a, b), version_[a] + version_[b]});
        if (!fresh && !(it->second && may_add_sweeps)) continue;
        const std::optional<Obstacle> obstacle = order_[a] < order_[b]
                                                     ? TryMerging(a, b, may_add_sweeps)
                                                     : TryMerging(b, a, may_add_sweeps);
        it->second = obstacle && obstacle->temporary;
        merged += !obstacle;
        if (obstacle && std::ranges::binary_search(Neighbours(b, before_), a)) {
          groups_[b].boundary = obstacle->reason;
        }
      }
    }
  }

  // The groups that `from` reaches without passing `to` in the order. Nothing if it reaches `to`
  // through any of them, or if there are too many to tell.
  std::optional<Ids> Between(int from, int to, const std::vector<Ids>& edges) const {
    const auto [low, high] = std::minmax(order_[from], order_[to]);
    Ids reached = {from};
    absl::flat_hash_set<int> seen;
    for (size_t next = 0; next < reached.size(); ++next) {
      for (int other : Neighbours(reached[next], edges)) {
        if ((other == to && next > 0) || reached.size() > kMaxCycleSearch) return std::nullopt;
        if (order_[other] > low && order_[other] < high && seen.insert(other).second) {
          reached.push_back(other);
        }
      }
    }
    reached.erase(reached.begin());
    std::ranges::sort(reached, {}, [&](int group) { return order_[group]; });
    return reached;
  }

  std::optional<Obstacle> TryMerging(int early, int late, bool may_add_sweeps) {
    const std::optional<Ids> later = Between(early, late, after_);
    const std::optional<Ids> earlier = later ? Between(late, early, before_) : std::nullopt;
    if (!earlier) return Obstacle{"other work has to run between them"};
    Ids members;
    std::ranges::merge(groups_[early].members, groups_[late].members, std::back_inserter(members));
    for (int id : members) {
      if (dag_[id].is<ir::Scatter>() &&
          std::ranges::binary_search(members, dag_[id].operands[0].id)) {
        return Obstacle{"a scatter waits for the copy that it writes into"};
      }
    }
    absl::StatusOr<Group> merged = Build(std::move(members));
    if (!merged.ok()) return Obstacle{std::string(merged.status().message())};
    const Cost &first = groups_[early].cost, &second = groups_[late].cost;
    if (merged->cost.total() >= first.total() + second.total()) {
      return Obstacle{"recomputing would cost more than storing"};
    }
    if (!may_add_sweeps &&
        merged->cost.bytes_read_again > first.bytes_read_again + second.bytes_read_again) {
      return Obstacle{"a long row would be read twice", /*temporary=*/true};
    }
    for (int id : groups_[late].members) group_of_[id] = early;
    groups_[early] = *std::move(merged);
    groups_[late] = {};
    version_[early] += version_[late] + 1;

    // What the later one needs moves ahead of the pair, and what needs the earlier one behind it.
    Ids moved = *earlier;
    moved.insert(moved.end(), {early, late});
    moved.insert(moved.end(), later->begin(), later->end());
    Ids places;
    for (int group : moved) places.push_back(order_[group]);
    std::ranges::sort(places);
    for (size_t i = 0; i < moved.size(); ++i) order_[moved[i]] = places[i];
    return std::nullopt;
  }

  // Makes the root an ordinary node, which each of its readers computes, if that is cheaper.
  bool TryRecomputing(int id) {
    const DagNode& node = dag_[id];
    if (!is_root_[id] || node.must_be_stored() ||
        node.is<ir::Snapshot, ir::Contract, ir::SoftmaxContract>() || dag_.IsStage(node))
      return false;
    const Ids loads = loads_[id], readers = readers_[id];
    if (IsUnfused(id) || std::ranges::any_of(readers, [&](int r) { return IsUnfused(r); }))
      return false;
    const int home = group_of_[id];
    std::map<int, Group> rebuilt;
    for (int reader : readers) rebuilt[group_of_[reader]];
    if (rebuilt.size() == rebuilt.count(home) || rebuilt.size() > kMaxRecomputingGroups)
      return false;
    // A reader may come after the update of an input, and would then see the new contents.
    if (std::ranges::any_of(loads, [&](int l) { return overwriter_.contains(dag_.Source(l)); })) {
      return false;
    }
    rebuilt[home];

    std::vector<Ids> saved;
    for (int loaded : loads) {
      saved.push_back(readers_[loaded]);
      std::erase(readers_[loaded], id);
      for (int reader : readers) Insert(readers_[loaded], reader);
    }
    is_root_[id] = false;
    double saving = 0;
    for (auto& [name, group] : rebuilt) {
      Ids members = groups_[name].members;
      std::erase(members, id);
      saving += groups_[name].cost.total();
      if (members.empty()) continue;
      absl::StatusOr<Group> built = Build(std::move(members));
      const bool fits = built.ok() && built->lowered.computed.size() < kMaxRecomputingNodes &&
                        Complexity(built->lowered.section) <= kMaxRecomputingComplexity &&
                        std::ssize(built->lowered.buffers) <= max_arguments_ / 2;
      saving -= fits ? built->cost.total() : kMaxElements * kMaxElements;
      if (!fits) break;
      group = *std::move(built);
    }
    if (saving <= 0) {
      is_root_[id] = true;
      for (size_t i = 0; i < loads.size(); ++i) readers_[loads[i]] = saved[i];
      return false;
    }
    for (int reader : readers) {
      std::erase(loads_[reader], id);
      for (int loaded : loads) AddLoad(reader, loaded);
    }
    readers_[id].clear();
    group_of_[id] = -1;
    for (auto& [name, group] : rebuilt) {
      group.boundary = groups_[name].boundary;
      groups_[name] = std::move(group);
      ++version_[name];
    }
    return true;
  }

  std::vector<Group> Collect() {
    Ids names, number(dag_.size(), -1);
    for (int name = 0; name < dag_.size(); ++name) {
      if (groups_[name].members.empty()) continue;
      number[name] = std::ssize(names);
      names.push_back(name);
    }
    for (int name : names) {
      for (int other : Neighbours(name, before_)) groups_[name].after.push_back(number[other]);
    }
    std::vector<Group> groups;
    for (int name : names) groups.push_back(std::move(groups_[name]));
    return groups;
  }

  const Dag& dag_;
  const int max_arguments_;
  const bool contraction_stages_;
  const std::set<int>& unfused_;
  std::vector<bool> is_root_;
  // For each node: what it loads and who loads it, and the steps that come before and after it.
  std::vector<Ids> loads_, readers_, before_, after_;
  absl::flat_hash_map<int, int> overwriter_;  // From an input's contents to its next write.
  std::vector<int> group_of_;
  // For each group. `order_` is topological, and `version_` grows whenever the group changes.
  std::vector<Group> groups_;
  std::vector<int> order_, version_;
  // For each merge that was tried, whether it was only deferred.
  absl::flat_hash_map<std::tuple<int, int, int>, bool> deferred_;
};

}  // namespace

absl::StatusOr<std::vector<Group>> Fuse(const Dag& dag, const PlanOptions& options) {
  std::set<int> stored_scores = options.refusals.unfused;
  stored_scores.insert(options.refusals.unchained.begin(), options.refusals.unchained.end());
  while (true) {
    const size_t before = stored_scores.size();
    Fuser fuser(dag, options, stored_scores);
    const absl::Status status = fuser.Start(stored_scores);
    if (status.ok()) return fuser.Run();
    if (stored_scores.size() == before) return status;
  }
}

absl::Status Verify(const Dag& dag, const std::vector<Group>& groups) {
  std::vector<int> memberships(dag.size());
  for (const Group& group : groups) {
    for (int id : group.members) ++memberships[id];
  }
  for (int id = 0; id < dag.size(); ++id) {
    if (memberships[id] > 1 ||
        (memberships[id] == 0 && (dag[id].must_be_stored() || dag[id].is_external()))) {
      return Invalid("%", id, " is in ", memberships[id], " groups");
    }
  }
  return absl::OkStatus();
}

std::string ToString(const Dag& dag, const std::vector<Group>& groups) {
  std::string out;
  for (const Group& group : groups) {
    absl::StrAppend(&out, "  group ", &group - groups.data(), ": %",
                    absl::StrJoin(group.members, " %"));
    if (!group.after.empty()) absl::StrAppend(&out, ", after ", absl::StrJoin(group.after, " "));
    if (!group.boundary.empty()) absl::StrAppend(&out, " (", group.boundary, ")");
    if (dag[group.members[0]].is_external()) {
      out += ", external\n";
    } else {
      absl::StrAppend(&out, ", on the buffers %", absl::StrJoin(group.lowered.owners, " %"), "\n",
                      ToString(group.lowered.section));
    }
  }
  return out;
}

}  // namespace crossfuse
