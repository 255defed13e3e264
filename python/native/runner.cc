// A compiled graph as PyTorch calls it: with a list of arguments, and no Python between its steps.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.h"
#include "crossfuse/conformance/check.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/overlap.h"
#include "crossfuse/program.h"
#include "crossfuse/reference.h"
#include "spare_arenas.h"
#include "torch_host.h"
#include "tracing.h"

namespace crossfuse::python {
namespace {

using namespace nb::literals;

// Called with each run's launches, fallbacks, products and copies while a profile is open. It is
// not per thread, since autograd runs a GPU's backward on a thread of its own.
PyObject* recorder = nullptr;

struct InputSource {
  int slot = 0;
  // The strides that views of its memory assume, if the graph takes any.
  std::optional<std::vector<Expr>> strides;
  bool updated = false;
  // Whether PyTorch may pass it with a negation that is not in its memory yet.
  bool unguarded = false;
};

struct SymbolSource {
  int slot = 0;
  nb::object extract;  // None if the slot holds the integer itself.
};

// How a graph's inputs, scalars, symbols, calls and outputs correspond to Python's objects. The
// first slots hold the arguments.
struct Wiring {
  int arguments = 0;
  std::vector<nb::object> later_slots;  // Constants, and null for those that calls fill.
  std::vector<InputSource> inputs;
  std::vector<int> scalars;
  std::vector<SymbolSource> symbols;
  // The graph serves a call only if each of these is at least 0, and never leaves 64 bits.
  std::vector<Expr> preconditions;
  // The graph's, and then those to make when it has ended, whose operands are its outputs.
  std::vector<ExternalCall> calls;

  int AddSlot(nb::object content) {
    later_slots.push_back(std::move(content));
    return arguments + static_cast<int>(later_slots.size()) - 1;
  }
  int CheckSlot(int slot) const {
    if (slot < 0 || slot >= arguments + later_slots.size()) Raise(Invalid("no slot ", slot));
    return slot;
  }
  void AddCall(nb::object function, nb::tuple positional, nb::dict named, std::vector<int> results,
               std::optional<int> keep, nb::object fallback, bool may_alias, nb::handle schema) {
    ExternalCall call{.function = std::move(function),
                      .results = std::move(results),
                      .keep = keep,
                      .fallback = std::move(fallback),
                      .may_alias = may_alias};
    for (nb::handle argument : positional) call.arguments.emplace_back(argument);
    for (nb::handle argument : named.values()) call.arguments.emplace_back(argument);
    if (nb::len(named) > 0) call.keywords = nb::tuple(named.keys());
    if (keep) CheckSlot(*keep);
    for (const Recipe& argument : call.arguments) argument.ListSlots(call.reads);
    if (!schema.is_none()) {
      call.op = Operator::Make(nb::cast<std::string>(schema[0]), nb::cast<std::string>(schema[1]),
                               nb::cast<nb::list>(schema[2]), nb::cast<std::string>(schema[3]));
      call.attempt = schema[4];
      if (call.op) call.route = Route::kUntried;
    }
    calls.push_back(std::move(call));
  }
  // For each slot, how many references the calls and the outputs have. None, if there is no call.
  std::vector<int> CountReaders(const Recipe& outputs) const {
    if (calls.empty()) return {};
    std::vector<int> reads, counts(arguments + later_slots.size());
    outputs.ListSlots(reads);
    for (const ExternalCall& c : calls) reads.insert(reads.end(), c.reads.begin(), c.reads.end());
    for (int slot : reads) ++counts[CheckSlot(slot)];
    return counts;
  }
};

using Symbols = absl::InlinedVector<int64_t, 8>;

class Runner {
 public:
  // With no device, the reference interpreter runs the graph. Unless `on_mismatch` is None, each
  // run is compared with the reference, and a difference goes to it as a message and a case's text.
  // `donated` holds positions among the arguments. A call that the graph cannot serve is an
  // UnsupportedError, unless `decline(reason, arguments)` is there to answer it.
  // `products` is handed to the profiles that record a run. One that `keeps_arenas` must be for
  // host memory, and any other releases the spare ones, so that they add nothing to its peak.
  // Unless it is None, `kept_copy(tensor)` gives a KeptCopy or None for each input of each call.
  // `origins` is for Sources. Unless `on_case` is None, it gets the first run as a case's text,
  // which holds all the inputs' elements if the case is to be `whole`.
  Runner(const Graph& graph, Wiring wiring, nb::handle outputs, const TorchTensors& torch,
         nb::object stream, Device* device, bool offload, bool fast, bool deterministic, bool tf32,
         bool autotune, nb::object on_mismatch, const std::vector<int>& donated, nb::object decline,
         nb::object products, bool keeps_arenas, bool replay, nb::object kept_copy,
         nb::object origins, nb::object on_case, bool whole)
      : wiring_(std::move(wiring)),
        outputs_(outputs),
        readers_(wiring_.CountReaders(outputs_)),
        torch_(torch),
        stream_(std::move(stream)),
        on_mismatch_(std::move(on_mismatch)),
        decline_(std::move(decline)),
        products_(std::move(products)),
        kept_copy_(std::move(kept_copy)),
        keeps_arenas_(keeps_arenas),
        sources_(graph_, std::move(origins)),
        on_case_(std::move(on_case)),
        kept_(whole ? conformance::Kept::kAll : conformance::Kept::kIndices) {
    if (wiring_.inputs.size() != graph.inputs().size() ||
        wiring_.scalars.size() != graph.scalars().size() ||
        wiring_.symbols.size() != graph.symbols().size()) {
      Raise(Invalid("the wiring does not match the graph"));
    }
    graph_ = graph;
    if (device) {
      CompileOptions options{.numerics = {fast, deterministic, tf32},
                             .offload = offload,
                             .autotune = autotune,
                             .replay = replay};
      options.library = false;  // The front end has kept for PyTorch what a library should do.
      for (int i = 0; i < std::ssize(wiring_.inputs); ++i) {
        if (std::ranges::count(donated, wiring_.inputs[i].slot) > 0) options.donated.push_back(i);
      }
      program_ = ValueOrRaise(Program::Create(graph, device, options));
    }
  }

  const Graph& graph() const { return graph_; }

  // Empties the list, as AOTAutograd's boxed convention asks.
  nb::object CallBoxed(nb::list arguments) const {
    Slots slots = FillSlots(arguments);
    arguments.clear();
    return Call(slots, 0);
  }

  // A function of Python's C API, since nanobind's dispatch copies the arguments twice.
  static PyObject* CallPlainly(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
    try {
      const Runner& runner = *nb::inst_ptr<Runner>(self);
      Slots slots = runner.FillSlots(absl::MakeSpan(arguments, count));
      return runner.Call(slots, runner.wiring_.arguments).release().ptr();
    } catch (nb::python_error& error) {
      error.restore();
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  }

 private:
  template <typename Sequence>
  Slots FillSlots(const Sequence& arguments) const {
    if (arguments.size() != wiring_.arguments) {
      Raise(Invalid("the graph takes ", wiring_.arguments, " arguments, not ", arguments.size()));
    }
    Slots slots;
    slots.reserve(wiring_.arguments + wiring_.later_slots.size());
    for (nb::handle argument : arguments) slots.push_back(nb::borrow(argument));
    slots.insert(slots.end(), wiring_.later_slots.begin(), wiring_.later_slots.end());
    return slots;
  }

  // The caller keeps the objects in the first `lent` slots alive.
  nb::object Call(Slots& slots, int lent) const {
    Symbols symbols;
    absl::InlinedVector<Literal, 4> scalars;
    if (!ReadNumbers(slots, symbols, scalars)) {
      return Decline(absl::UnimplementedError("a Python integer is out of its kernels' range"),
                     slots);
    }
    if (refusal_ && refusal_->symbols == symbols) return Decline(refusal_->reason, slots);
    for (const InputSource& source : wiring_.inputs) {
      if (!torch_.HasPrivateFormat(slots[source.slot])) continue;
      return Decline(absl::UnimplementedError("an input is in a private format"), slots);
    }
    const absl::InlinedVector<std::optional<int64_t>, 8> known(symbols.begin(), symbols.end());
    absl::InlinedVector<Tensor, 8> inputs;
    inputs.reserve(wiring_.inputs.size());
    std::vector<nb::object> kept;
    for (const InputSource& source : wiring_.inputs) {
      // A weight cannot be freed early, so its slot may as well keep it, which is cheaper.
      nb::object& object = slots[source.slot];
      if (!kept_copy_.is_none() && !kept.emplace_back(kept_copy_(object)).is_none() &&
          !nb::isinstance<KeptCopy>(kept.back())) {
        Raise(Invalid("kept_copy must give a KeptCopy or None"));
      }
      const bool stays = source.slot < lent || (keeps_arenas_ && Py_REFCNT(object.ptr()) > 1);
      inputs.push_back(ReadInput(source, object, stays, symbols));
      if (!stays) object.reset();  // So that a saved activation is freed after its last use.
    }

    TorchHost host(torch_, wiring_.calls, stream_, slots, readers_, absl::MakeSpan(inputs),
                   recorder != nullptr, keeps_arenas_);
    host.UseKeptCopies(kept);
    std::optional<RunTracer> tracer;
    if (RunTracer::IsWanted()) host.UseTracer(&tracer.emplace(sources_));
    if (!keeps_arenas_) ReleaseSpareArenas();
    absl::StatusOr<std::vector<Tensor>> outputs = Run({inputs, scalars, known}, host);
    if (outputs.ok()) host.Finish(graph_.calls().size(), *outputs, symbols);
    if (tracer) tracer->Report();
    if (recorder && !is_racing) {
      nb::borrow(recorder)(host.launches(), host.fallbacks(), products_, host.copies());
    }
    if (outputs.ok())
      return outputs_.Build(
          {torch_, *outputs, slots, symbols, /*escapes=*/true, host.surroundings()});

    const absl::Status& status = outputs.status();
    if (!host.started() && absl::IsFailedPrecondition(status)) Raise(status, "OverlapError");
    if (host.started() || !absl::IsUnimplemented(status)) host.Rethrow(status);
    refusal_ = {symbols, status};
    for (size_t i = 0; i < inputs.size(); ++i) {
      slots[wiring_.inputs[i].slot] = torch_.Wrap(inputs[i], /*escapes=*/true);
    }
    return Decline(status, slots);
  }

  nb::object Decline(const absl::Status& reason, const Slots& slots) const {
    if (decline_.is_none()) Raise(reason);
    nb::list arguments;
    for (int i = 0; i < wiring_.arguments; ++i) arguments.append(slots[i]);
    return decline_(std::string(reason.message()), arguments);
  }

  // Whether the graph serves these numbers. Python's integers have no limit, and its own wrap.
  bool ReadNumbers(const Slots& slots, Symbols& symbols,
                   absl::InlinedVector<Literal, 4>& scalars) const {
    for (const SymbolSource& source : wiring_.symbols) {
      nb::handle object = slots[source.slot];
      if (!nb::try_cast(source.extract.is_none() ? nb::borrow(object) : source.extract(object),
                        symbols.emplace_back())) {
        return false;
      }
    }
    for (size_t i = 0; i < wiring_.scalars.size(); ++i) {
      const std::optional<Literal> scalar =
          ReadScalar(slots[wiring_.scalars[i]], graph_.dtype(graph_.scalars()[i]));
      if (!scalar) return false;
      scalars.push_back(*scalar);
    }
    return std::ranges::all_of(wiring_.preconditions, [&](const Expr& e) {
      return MagnitudeBound(e, symbols) != kNoUpperBound && Evaluate(e, symbols) >= 0;
    });
  }

  absl::StatusOr<std::vector<Tensor>> Run(const Arguments& arguments, Host& host) const {
    if (!program_) return RunReference(graph_, arguments, &host);
    if (on_mismatch_.is_none()) {
      if (on_case_.is_none()) return program_->Run(arguments, &host);
      const nb::object on_case = std::exchange(on_case_, nb::none());
      std::string text;
      auto outputs = conformance::RunRecorded(*program_, arguments, host, kept_, text);
      if (!text.empty()) on_case(text);
      return outputs;
    }
    XF_ASSIGN_OR_RETURN(conformance::CheckedRun run,
                        conformance::RunChecked(*program_, arguments, &host));
    if (run.mismatch) on_mismatch_(run.mismatch->message, run.mismatch->case_text);
    return std::move(run.outputs);
  }

  std::optional<Literal> ReadScalar(nb::handle object, DType dtype) const {
    if (PyFloat_Check(object.ptr())) return Literal::FromDouble(dtype, nb::cast<double>(object));
    if (PyBool_Check(object.ptr())) return Literal::FromInt(dtype, object.ptr() == Py_True);
    if (!PyLong_Check(object.ptr())) return torch_.ReadScalar(object);
    int64_t integer = 0;
    if (!nb::try_cast(object, integer)) return std::nullopt;
    return Literal::FromInt(dtype, integer);
  }

  Tensor ReadInput(const InputSource& source, nb::handle object, bool lent,
                   absl::Span<const int64_t> symbols) const {
    const bool negated = source.unguarded && nb::cast<bool>(object.attr("is_neg")());
    Tensor tensor = negated ? torch_.Read(object.attr("resolve_neg")()) : torch_.Read(object, lent);
    if (source.updated && tensor.owner.get() != object.ptr()) {
      Raise(Invalid("a mutated input has no memory: autograd's tensors of zeros are immutable"));
    }
    if (!source.strides || source.strides->size() != tensor.strides.size()) return tensor;

    Sizes traced;
    for (const Expr& stride : *source.strides) traced.push_back(Evaluate(stride, symbols));
    if (SameLayout(tensor.sizes, tensor.strides, traced)) return tensor;
    // A hook on saved tensors, for one, may hand back another layout.
    if (source.updated) Raise(Invalid("a mutated input has other strides than it was traced with"));
    tensor.strides = std::move(traced);
    return torch_.Conform(object, tensor);
  }

  Graph graph_;
  std::unique_ptr<Program> program_;
  Wiring wiring_;
  Recipe outputs_;
  std::vector<int> readers_;
  TorchTensors torch_;
  nb::object stream_, on_mismatch_, decline_, products_, kept_copy_;
  bool keeps_arenas_;
  Sources sources_;
  mutable nb::object on_case_;
  conformance::Kept kept_;
  // The plugin's last refusal, so that it is not asked again for each call.
  struct Refusal {
    Symbols symbols;
    absl::Status reason;
  };
  mutable std::optional<Refusal> refusal_;
};

// A boxed function behind the core's check for overlap. Unlike a program, it sees tensors of every
// type and device, and writes that PyTorch makes. The lists hold positions among the arguments.
struct OverlapGuard {
  nb::object function;
  TorchTensors reader;
  std::vector<int> tensors, written;

  nb::object Call(const nb::list& arguments) const {
    std::vector<Tensor> bytes(arguments.size(), Tensor{.sizes = {0}, .strides = {1}});
    std::vector<bool> is_written(arguments.size());
    for (int i : tensors) bytes.at(i) = reader.BytesOf(arguments[i]);
    for (int i : written) is_written.at(i) = true;
    if (const std::optional<Overlap> found = FindOverlap(bytes, is_written)) {
      Raise(Invalid("input ", found->written, " is updated, and shares memory with input ",
                    found->other),
            "OverlapError");
    }
    return function(arguments);
  }
};

void BindWiring(nb::module_& m) {
  nb::class_<TensorRef>(m, "TensorRef").def(nb::init<int>());
  nb::class_<SlotRef>(m, "SlotRef").def(nb::init<int>()).def_ro("index", &SlotRef::index);
  nb::class_<Wiring>(m, "Wiring")
      .def("__init__", [](Wiring* w, int arguments) { new (w) Wiring{arguments}; })
      .def("add_constant", &Wiring::AddSlot, "content"_a.none())
      .def("add_slot", [](Wiring& w) { return w.AddSlot({}); })
      .def(
          "add_input",
          [](Wiring& w, int slot, std::optional<std::vector<Expr>> strides, bool updated,
             bool unguarded) {
            w.inputs.push_back({w.CheckSlot(slot), std::move(strides), updated, unguarded});
          },
          "slot"_a, "strides"_a.none(), "updated"_a, "unguarded"_a)
      .def("add_scalar", [](Wiring& w, int slot) { w.scalars.push_back(w.CheckSlot(slot)); })
      .def(
          "add_symbol",
          [](Wiring& w, int slot, nb::object extract) {
            w.symbols.push_back({w.CheckSlot(slot), std::move(extract)});
          },
          "slot"_a, "extract"_a.none())
      .def("add_precondition", [](Wiring& w, const Expr& e) { w.preconditions.push_back(e); })
      .def("add_call", &Wiring::AddCall, "function"_a, "args"_a, "kwargs"_a, "results"_a,
           "keep"_a.none(), "fallback"_a.none(), "may_alias"_a, "schema"_a.none());
}

}  // namespace

PyObject* Recorder() { return recorder; }

void BindRunner(nb::module_& m) {
  BindWiring(m);
  nb::class_<TorchTensors>(m, "TorchTensors")
      .def(nb::init<Device*, nb::object, nb::object, nb::object, nb::dict, nb::handle, nb::object,
                    nb::object>(),
           "device"_a.none(), "allocate"_a, "view"_a, "reinterpret"_a, "dtypes"_a,
           "exchange_api"_a.none(), "has_private_format"_a.none(), "is_sole_owner"_a)
      .def("use_stable_interface", &TorchTensors::UseStableInterface)
      .def("use_quick_allocator", &TorchTensors::UseQuickAllocator, "allocate"_a,
           "current"_a.none(), "index"_a);
  nb::class_<OverlapGuard>(m, "OverlapGuard", nb::dynamic_attr(), nb::is_weak_referenceable())
      .def(nb::init<nb::object, TorchTensors, std::vector<int>, std::vector<int>>())
      .def("__call__", &OverlapGuard::Call);
  nb::class_<Runner>(m, "Runner", nb::dynamic_attr(), nb::is_weak_referenceable())
      .def(nb::init<const Graph&, Wiring, nb::handle, const TorchTensors&, nb::object, Device*,
                    bool, bool, bool, bool, bool, nb::object, const std::vector<int>&, nb::object,
                    nb::object, bool, bool, nb::object, nb::object, nb::object, bool>(),
           "graph"_a, "wiring"_a, "outputs"_a.none(), "tensors"_a, "stream"_a.none(),
           "device"_a.none(), "offload"_a = false, "fast"_a = false, "deterministic"_a = false,
           "tf32"_a = false, "autotune"_a = false, "on_mismatch"_a = nb::none(),
           "donated"_a = std::vector<int>(), "decline"_a = nb::none(), "products"_a = nb::tuple(),
           "keeps_arenas"_a = false, "replay"_a = false, "kept_copy"_a = nb::none(),
           "origins"_a = nb::none(), "on_case"_a = nb::none(), "whole"_a = false)
      .def_prop_ro("graph", &Runner::graph)
      .def("__call__", &Runner::CallBoxed)
      .def_prop_ro("call", [](nb::pointer_and_handle<Runner> self) {
        static PyMethodDef method = {"call", AsMethod(Runner::CallPlainly), METH_FASTCALL, nullptr};
        return Checked(PyCFunction_New(&method, self.h.ptr()));
      });
  nb::class_<LaunchInfo>(m, "Launch", "One launch of a fused kernel.")
      .def_prop_ro("device", [](const LaunchInfo& l) { return l.device ? l.device->id() : ""; })
      .def_prop_ro("simulated",
                   [](const LaunchInfo& l) { return l.device && l.device->simulated(); })
      .def_ro("name", &LaunchInfo::name)
      .def_ro("device_kernels", &LaunchInfo::device_kernels)
      .def_ro("bytes_read", &LaunchInfo::bytes_read)
      .def_ro("bytes_written", &LaunchInfo::bytes_written)
      .def("__repr__", [](const LaunchInfo& l) {
        return absl::StrCat("<Launch ", l.name, " on ", l.device ? l.device->id() : "", ">");
      });
  nb::class_<CopyInfo>(m, "Copy", "One copy between the host and the device of an offloaded graph.")
      .def_ro("to_device", &CopyInfo::to_device)
      .def_ro("bytes", &CopyInfo::bytes)
      .def("__repr__", [](const CopyInfo& c) {
        return absl::StrCat("<Copy of ", c.bytes, " bytes to the ",
                            c.to_device ? "device>" : "host>");
      });
  nb::class_<KeptCopy>(m, "KeptCopy").def(nb::init<>());

  m.def("release_spare_arenas", &ReleaseSpareArenas);
  m.def("share_torch_threads", &ShareTorchThreads);
  m.def(
      "set_recorder",
      [](nb::object function) {
        Py_XDECREF(
            std::exchange(recorder, function.is_none() ? nullptr : function.release().ptr()));
      },
      "function"_a.none());
}

}  // namespace crossfuse::python
