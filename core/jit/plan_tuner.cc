#include "jit/plan_tuner.h"

#include <bit>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/planning.h"
#include "crossfuse/internal/race.h"
#include "crossfuse/text.h"
#include "runtime/executor.h"
#include "runtime/log.h"

namespace crossfuse {
namespace {

// A plan is named by one of these for each class.
constexpr char kByRule = '-', kGenerated = 'g', kLibrary = 'l';

using Classes = std::map<std::string, std::vector<int>>;

Classes FindClasses(const Graph& graph) {
  Classes classes;
  for (int id = 0; id < graph.size(); ++id) {
    const Node& node = graph.node(id);
    if (node.kind != NodeKind::kContract) continue;
    classes[absl::StrCat(graph.Describe(node.operands[0]), "*", graph.Describe(node.operands[1]),
                         "=", graph.Describe(Value{id}))]
        .push_back(id);
  }
  return classes;
}

Refusals RefusalsFor(const Classes& classes, absl::string_view name) {
  Refusals refusals;
  for (size_t i = 0; const auto& [description, nodes] : classes) {
    const char way = i < name.size() ? name[i++] : kByRule;
    if (way == kByRule) continue;
    (way == kGenerated ? refusals.no_library : refusals.to_library)
        .insert(nodes.begin(), nodes.end());
  }
  return refusals;
}

size_t CountLibraryCalls(const BoundPlan& bound) {
  return std::ranges::count(bound.plan().launches, nullptr, &Launch::kernel);
}

// Sizes and strides between the same powers of two share an answer.
std::string Question(const Graph& graph, const CompileOptions& options,
                     const Arguments& arguments) {
  std::string text = absl::StrCat("plan ", options.numerics.fast, options.numerics.tf32);
  for (const Tensor& input : arguments.inputs) {
    for (const Sizes* numbers : {&input.sizes, &input.strides}) {
      for (int64_t n : *numbers) absl::StrAppend(&text, " ", std::bit_width<uint64_t>(n));
    }
  }
  return absl::StrCat(text, "\n", PrintGraph(graph));
}

class Search {
 public:
  Search(const Classes& classes, Device& device, PlanBinder bind, std::vector<Tensor> inputs,
         absl::Span<const Literal> scalars)
      : classes_(classes),
        device_(device),
        bind_(bind),
        inputs_(std::move(inputs)),
        scalars_(scalars) {}

  absl::StatusOr<std::string> Run() {
    std::string best(classes_.size(), kByRule);
    XF_ASSIGN_OR_RETURN(std::shared_ptr<const BoundPlan> leader, bind_({}));
    for (size_t i = 0; const auto& [description, nodes] : classes_) {
      for (char way : {kGenerated, kLibrary}) {
        std::string name = best;
        name[i] = way;
        const auto rival = bind_(RefusalsFor(classes_, name));
        // One of the two ways is the leader's own.
        if (!rival.ok() || CountLibraryCalls(**rival) == CountLibraryCalls(*leader)) continue;
        XF_ASSIGN_OR_RETURN(const bool wins, Beats(**rival, *leader, description, way));
        if (wins) std::tie(best, leader) = std::tie(name, *rival);
        break;
      }
      ++i;
    }
    return best;
  }

 private:
  absl::StatusOr<bool> Beats(const BoundPlan& rival, const BoundPlan& leader,
                             absl::string_view description, char way) {
    const auto running = [this](const BoundPlan& plan) {
      return Contestant{
          [this, &plan](int) { return Execute(plan, inputs_, scalars_, host_).status(); }};
    };
    Contestant contestants[] = {running(leader), running(rival)};
    XF_RETURN_IF_ERROR(contestants[0].run(0));  // A first run tunes the kernels.
    if (!contestants[1].run(0).ok()) return false;
    XF_ASSIGN_OR_RETURN(const size_t winner, Race(device_, nullptr, absl::MakeSpan(contestants)));
    const bool generates = way == kGenerated;
    const char* const unit = device_.simulated() ? "simulator_us" : "us";
    Log(Topic::kTuning,
        absl::StrFormat("product=\"%s\" generated_%s=%.2f library_%s=%.2f chosen=%s", description,
                        unit, 1e6 * contestants[generates].seconds, unit,
                        1e6 * contestants[!generates].seconds,
                        generates == (winner == 1) ? "generated" : "library"));
    return winner == 1;
  }

  const Classes& classes_;
  Device& device_;
  const PlanBinder bind_;
  const std::vector<Tensor> inputs_;
  const absl::Span<const Literal> scalars_;
  Host host_;  // It lends no stream, so a failed check is only an error.
};

}  // namespace

absl::StatusOr<std::optional<Refusals>> ChoosePlan(const Graph& graph, Device& device,
                                                   const CompileOptions& options,
                                                   const Arguments& arguments, xf_stream stream,
                                                   PlanBinder bind) {
  // A call may have effects, and under deterministic numerics no sum may hang on a clock.
  if (!device.capabilities().library_matmul || !options.library || !graph.calls().empty() ||
      options.numerics.deterministic) {
    return Refusals();
  }
  const Classes classes = FindClasses(graph);
  if (classes.empty()) return Refusals();
  XF_ASSIGN_OR_RETURN(const StoredChoice choice,
                      StoredChoice::For(device, Question(graph, options, arguments)));
  if (const std::optional<std::string> known = choice.Recall()) return RefusalsFor(classes, *known);
  XF_ASSIGN_OR_RETURN(const bool capturing, device.IsCapturing(stream));
  if (capturing) return std::nullopt;

  XF_RETURN_IF_ERROR(bind({}).status());  // It checks the arguments.
  XF_RETURN_IF_ERROR(device.Synchronize(stream));
  std::vector<Tensor> inputs(arguments.inputs.begin(), arguments.inputs.end());
  for (const InputUpdate& update : graph.updates()) {
    Tensor& input = inputs[graph.node(update.input).ref];
    const absl::StatusOr<Tensor> copy = input.base ? input.CopyTo(input.device) : input;
    if (!copy.ok()) return Refusals();
    input = *copy;
  }
  // If a trial fails, the run itself tells whether the arguments are to blame.
  const absl::StatusOr<std::string> best =
      Search(classes, device, bind, std::move(inputs), arguments.scalars).Run();
  if (!best.ok()) return Refusals();
  choice.Remember(*best);
  return RefusalsFor(classes, *best);
}

}  // namespace crossfuse
