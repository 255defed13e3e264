// The list of passes.
#include "compiler/compiler.h"

#include <algorithm>

#include "compiler/fusion/fuse.h"
#include "compiler/passes/passes.h"
#include "compiler/schedule/schedule.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse {
namespace {

// The program, in each of the forms that it has reached.
struct Forms {
  const Graph& graph;
  const Specialization& call;
  const PlanOptions& options;
  Dag dag;
  std::vector<Group> groups;
  std::vector<Batch> batches;
  PlanDraft draft;
  absl::Status status;
};

// How to print and check the form that a pass leaves.
struct Form {
  std::string (*print)(const Forms&);
  absl::Status (*verify)(const Forms&);
};

constexpr Form kDag = {[](const Forms& f) { return ToString(f.dag); },
                       [](const Forms& f) { return Verify(f.dag); }};
constexpr Form kGroups = {[](const Forms& f) { return ToString(f.dag, f.groups); },
                          [](const Forms& f) { return Verify(f.dag, f.groups); }};
constexpr Form kBatches = {[](const Forms& f) { return ToString(f.batches); },
                           [](const Forms& f) { return Verify(f.groups, f.batches); }};
constexpr Form kPlan = {[](const Forms& f) { return ToString(f.draft.plan); },
                        [](const Forms& f) { return Verify(f.draft.plan); }};

struct Pass {
  const char* name;
  const Form& form;
  void (*run)(Forms&);
};

// For a pass that can fail.
template <typename T>
void Keep(Forms& f, T& form, absl::StatusOr<T> made) {
  f.status = made.status();
  if (made.ok()) form = *std::move(made);
}

constexpr Pass kPasses[] = {
    {"specialize", kDag, [](Forms& f) { f.dag = Specialize(f.graph, f.call); }},
    {"push_slices", kDag, [](Forms& f) { f.dag = PushSlices(f.dag); }},
    {"expand_softmax", kDag, [](Forms& f) { f.dag = ExpandSoftmax(f.dag, f.options); }},
    {"lower_sorts", kDag, [](Forms& f) { f.dag = LowerSorts(f.dag, f.options); }},
    {"lower_contractions", kDag, [](Forms& f) { f.dag = LowerContractions(f.dag, f.options); }},
    {"simplify", kDag, [](Forms& f) { f.dag = Simplify(f.dag); }},
    {"split_scatters", kDag, [](Forms& f) { f.dag = SplitScatters(f.dag); }},
    {"fold_one_hot_sums", kDag, [](Forms& f) { f.dag = FoldOneHotSums(f.dag); }},
    {"split_reductions", kDag, [](Forms& f) { f.dag = SplitReductions(f.dag); }},
    {"stage_windows", kDag, [](Forms& f) { f.dag = StageWindows(f.dag, f.options); }},
    {"update_in_place", kDag, [](Forms& f) { f.dag = UpdateInPlace(f.dag); }},
    {"assign_memory", kDag, [](Forms& f) { f.dag = AssignMemory(f.dag); }},
    {"fuse", kGroups, [](Forms& f) { Keep(f, f.groups, Fuse(f.dag, f.options)); }},
    {"order_groups", kBatches,
     [](Forms& f) { Keep(f, f.batches, OrderGroups(f.dag, f.groups, f.options)); }},
    {"build_plan", kPlan,
     [](Forms& f) {
       Keep(f, f.draft,
            BuildPlan(f.graph, f.call.signature, f.dag, f.groups, f.batches, f.options.numerics));
     }},
    {"postpone_calls", kPlan, [](Forms& f) { PostponeCalls(f.draft, f.options.donated); }},
    {"offload", kPlan,
     [](Forms& f) {
       if (f.options.offload) Offload(f.draft.plan);
     }},
    {"insert_frees", kPlan, [](Forms& f) { InsertFrees(f.draft.plan); }},
    {"reuse_donated", kPlan, [](Forms& f) { ReuseDonated(f.draft, f.options.donated); }},
};

// Whether a dot is part of attention, or needs the result of another stage.
bool ChainsDots(const Section& section) {
  const auto is_result = [&](int32_t id) { return section.body[id].kind == Instr::Kind::kResult; };
  return std::ranges::any_of(section.stages, [&](const Stage& stage) {
    return stage.is_dot() && (section.inner_axes() != 0 ||
                              std::ranges::any_of(Slice(section, stage.operands), is_result));
  });
}

}  // namespace

void Refusals::Add(const Launch& launch, const LaunchNotes& notes) {
  const GeneratedKernel* kernel = launch.kernel();
  const auto add_to = [&](std::set<int>& nodes) {
    const size_t before = nodes.size();
    for (Value node : notes.nodes) nodes.insert(node.id);
    return nodes.size() > before;
  };
  add_to(kernel ? unpacked : no_library);
  if (!kernel || kernel->description.sections.size() != 1) return;
  const Section& section = kernel->description.sections[0];
  if (ChainsDots(section) && add_to(unchained)) return;
  if (!(HasDot(section) || HasSort(section)) || !add_to(expanded)) add_to(unfused);
}

absl::StatusOr<CompiledPlan> Compile(const Graph& graph, const Specialization& specialization,
                                     const PlanOptions& options) {
  Forms forms{graph, specialization, options};
  for (const Pass& pass : kPasses) {
    pass.run(forms);
    if (forms.status.ok() && options.verify) forms.status = pass.form.verify(forms);
    if (!forms.status.ok()) {
      return absl::InternalError(
          absl::StrCat("the pass ", pass.name, " failed: ", forms.status.message()));
    }
    if (options.dump) options.dump(absl::StrCat("after ", pass.name, "\n", pass.form.print(forms)));
  }
  return CompiledPlan{std::move(forms.draft.plan), std::move(forms.draft.notes)};
}

}  // namespace crossfuse
