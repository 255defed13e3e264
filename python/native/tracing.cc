#include "tracing.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <chrono>

#include "absl/strings/str_cat.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/progress.h"
#include "stable_api.h"

namespace crossfuse::python {
namespace {

using namespace nb::literals;

// PyTorch's profiler is on while `variables[flag]` is True.
struct Profiler {
  PyObject *variables = nullptr, *flag = nullptr;
  int32_t (*begin)(const char* name, void* keywords, const void* inputs, uint64_t count,
                   void** range) = nullptr;
  int32_t (*end)(void* range) = nullptr;

  bool IsOn() const { return variables && PyDict_GetItem(variables, flag) == Py_True; }
} profiler;

// Called with each run's origins, timed launches and timed calls, on any thread.
PyObject* timer = nullptr;

void FollowProfiler(nb::dict variables, nb::str flag) {
  profiler.begin =
      reinterpret_cast<decltype(profiler.begin)>(FindInTorch("aoti_record_function_start"));
  profiler.end = reinterpret_cast<decltype(profiler.end)>(FindInTorch("aoti_record_function_end"));
  if (!profiler.begin || !profiler.end) return;
  profiler.flag = flag.release().ptr();
  profiler.variables = variables.release().ptr();
}

// How much a node says about the kernel that it is in. Those of weight 0 may be shared among ops,
// or added for a later op's sake, so their labels would mislead.
int Weight(const Node& node) {
  switch (node.kind) {
    case NodeKind::kSoftmaxContract: return 4;
    case NodeKind::kContract: return 3;
    case NodeKind::kInput:
    case NodeKind::kScalar:
    case NodeKind::kConstant:
    case NodeKind::kSize:
    case NodeKind::kBroadcast:
    case NodeKind::kMaterialize:
    case NodeKind::kAlias:
    case NodeKind::kResult: return 0;
    case NodeKind::kReduce:
    case NodeKind::kScan:
    case NodeKind::kScatter: return 2;
    default: return 1;
  }
}

}  // namespace

void Sources::Load() const {
  if (ops_) return;
  decltype(ops_)::value_type ops;
  if (!origins_.is_none()) ops = nb::cast<decltype(ops)>(origins_.attr("ops")());
  if (!ops_) ops_ = std::move(ops);  // Another thread may have had the lock meanwhile.
}

std::string Sources::NameOf(const LaunchInfo& launch, const LaunchOrigin& origin) const {
  constexpr size_t kMostWords = 8;
  using Word = std::pair<absl::string_view, int>;  // With the weight of its heaviest node.
  std::vector<Word> words;
  for (int id : origin.nodes) {
    const auto after = std::ranges::upper_bound(*ops_, id, {}, &std::pair<int, std::string>::first);
    const int weight = Weight(graph_.node(id));
    if (after == ops_->begin() || weight == 0 || std::prev(after)->second.empty()) continue;
    const absl::string_view op = std::prev(after)->second;
    const auto known = std::ranges::find(words, op, &Word::first);
    Word& word = known == words.end() ? words.emplace_back(op, weight) : *known;
    word.second = std::max(word.second, weight);
  }
  const bool is_cut = words.size() > kMostWords;
  while (words.size() > kMostWords) words.erase(std::ranges::min_element(words, {}, &Word::second));
  std::string name = "crossfuse::fused";
  for (const Word& word : words) absl::StrAppend(&name, "_", word.first);
  return words.empty() ? absl::StrCat(name, "_", launch.name) : name + (is_cut ? "_etc" : "");
}

bool RunTracer::IsWanted() { return (timer || profiler.IsOn()) && !is_racing; }

RunTracer::RunTracer(const Sources& sources)
    : sources_(sources), is_profiled_(profiler.IsOn()), timer_(nb::borrow(timer)) {
  sources.Load();
}

void RunTracer::BeginLaunch(const LaunchInfo& launch, const LaunchOrigin& origin) {
  if (!is_profiled_) return;
  const std::string name = sources_.NameOf(launch, origin);
  if (profiler.begin(name.c_str(), nullptr, nullptr, 0, &range_) != 0) range_ = nullptr;
}

void RunTracer::EndLaunch() {
  if (range_) profiler.end(std::exchange(range_, nullptr));
}

absl::Status RunTracer::Call(int index, nb::handle fallback, Device* device, xf_stream stream,
                             absl::FunctionRef<absl::Status()> call) {
  if (!timer_) return call();
  double seconds = 0;
  if (device) {
    XF_ASSIGN_OR_RETURN(seconds, device->Time(call, stream));
  } else {
    const auto start = std::chrono::steady_clock::now();
    XF_RETURN_IF_ERROR(call());
    seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  const Value node = sources_.graph().calls()[index];
  calls_.append(nb::make_tuple(node.id, sources_.graph().node(node).name, fallback, seconds));
  return absl::OkStatus();
}

void RunTracer::Report() const {
  if (!timer_) return;
  nb::list launches;
  for (const TimedLaunch& launch : launches_) {
    std::vector<std::pair<int, int>> weights;
    for (int id : launch.origin.nodes) weights.emplace_back(id, Weight(sources_.graph().node(id)));
    launches.append(nb::make_tuple(launch, sources_.NameOf(launch.info, launch.origin), weights));
  }
  timer_(sources_.origins(), launches, calls_);
}

void BindTracing(nb::module_& m) {
  nb::class_<TimedLaunch>(m, "TimedLaunch")
      .def_prop_ro("launch", [](const TimedLaunch& t) { return t.info; })
      .def_prop_ro("boundary", [](const TimedLaunch& t) { return t.origin.boundary; })
      .def_ro("seconds", &TimedLaunch::seconds);
  nb::class_<RooflineBound>(m, "RooflineBound")
      .def_ro("operations", &RooflineBound::operations)
      .def_prop_ro("seconds", &RooflineBound::least_seconds)
      .def_prop_ro("limit", &RooflineBound::limit);
  nb::class_<PeakRates>(m, "PeakRates")
      .def(nb::init<Device&>())
      .def("bound", [](PeakRates& p, const TimedLaunch& t) { return ValueOrRaise(p.Bound(t)); })
      .def_prop_ro("bytes_per_second", &PeakRates::bytes_per_second)
      .def_prop_ro("operations_per_second", &PeakRates::operations_per_second);

  struct ProgressBlock {
    std::string what;
    std::shared_ptr<Progress> shown;
  };
  nb::class_<ProgressBlock>(m, "Progress")
      .def("__init__", [](ProgressBlock* p, std::string what) { new (p) ProgressBlock{what}; })
      .def("__enter__", [](ProgressBlock& p) { p.shown = std::make_shared<Progress>(p.what); })
      .def("__exit__", [](ProgressBlock& p, const nb::args&) { p.shown.reset(); });

  m.def("follow_profiler", &FollowProfiler);
  m.def(
      "set_timer",
      [](nb::object function) {
        Py_XDECREF(std::exchange(timer, function.is_none() ? nullptr : function.release().ptr()));
      },
      "function"_a.none());
}

}  // namespace crossfuse::python
