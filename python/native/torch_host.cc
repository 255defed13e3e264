#include "torch_host.h"

#include "crossfuse/device_api/status.h"
#include "spare_arenas.h"
#include "tracing.h"

namespace crossfuse::python {

template <typename Function>
auto TorchHost::Guarded(Function function) -> decltype(function()) {
  try {
    return function();
  } catch (const std::exception&) {
    exception_ = std::current_exception();
    return absl::AbortedError("PyTorch raised an exception");
  }
}

Tensor TorchHost::Hold(Tensor tensor) {
  if (waited_) held_.push_back(tensor.owner);
  return tensor;
}

absl::StatusOr<Tensor> TorchHost::Allocate(DType dtype, const Sizes& sizes, const Sizes& strides,
                                           Device*) {
  return Guarded([&]() -> absl::StatusOr<Tensor> {
    if (strides.size() == sizes.size()) return Hold(torch_.Allocate(dtype, sizes, strides));
    return Hold(torch_.Allocate(dtype, sizes, RowMajorStrides(sizes)));
  });
}

absl::StatusOr<Tensor> TorchHost::AllocateArena(int64_t bytes, Device* device) {
  if (!keeps_arenas_) return Host::AllocateArena(bytes, device);
  return Guarded([&]() -> absl::StatusOr<Tensor> { return TakeSpareArena(torch_, bytes); });
}

absl::StatusOr<Tensor> TorchHost::View(const Tensor& base, const Sizes& sizes, const Sizes& strides,
                                       int64_t offset) {
  return Guarded(
      [&]() -> absl::StatusOr<Tensor> { return torch_.View(base, sizes, strides, offset); });
}

absl::Status TorchHost::Call(int index, absl::string_view name, absl::Span<const Tensor> operands,
                             absl::Span<const int64_t> symbols, absl::Span<Tensor> results) {
  if (index < 0 || index >= calls_.size()) return Invalid("no function was given for ", name);
  const auto call = [&] {
    // With no stream lent, the core has waited for its kernels before a call.
    std::erase_if(held_, [](const auto& owner) { return owner.use_count() == 1; });
    Run(calls_[index], operands, symbols, results);
    if (!current_stream_.is_none() && !torch_.is_built_in()) current_stream_();
    return absl::OkStatus();
  };
  if (!tracer_) return Guarded(call);
  return Guarded([&] {
    Device* const device = stream_ ? torch_.device() : nullptr;
    return tracer_->Call(index, calls_[index].fallback, device, stream_.value_or(nullptr),
                         [&] { return Guarded(call); });
  });
}

Tracer* TorchHost::tracer() { return tracer_; }

void TorchHost::Finish(size_t first, absl::Span<const Tensor> outputs,
                       absl::Span<const int64_t> symbols) {
  for (size_t i = first; i < calls_.size(); ++i) Run(calls_[i], outputs, symbols, {});
}

void TorchHost::Run(const ExternalCall& call, absl::Span<const Tensor> operands,
                    absl::Span<const int64_t> symbols, absl::Span<Tensor> results) {
  started_ = true;
  const Ingredients from{torch_, operands, slots_, symbols, call.may_alias, surroundings_};
  if (recording_ && !call.fallback.is_none()) fallbacks_.push_back(call.fallback);
  const bool possible = call.route != Route::kPython && surroundings_.AllowDirectCalls(torch_) &&
                        call.op->Accepts(from);
  if (!possible || call.route == Route::kUntried) {
    RunInPython(call, from, results, /*trial=*/possible);
  } else if (!RunDirectly(call, from, results)) {
    // This raises what eager would. If it does not, then the interface itself is at fault.
    PyErr_Clear();
    RunInPython(call, from, results, /*trial=*/false);
    call.route = Route::kPython;
  }
  for (int slot : call.reads) {
    if (--readers_[slot] == 0) slots_[slot].reset();
  }
}

bool TorchHost::RunDirectly(const ExternalCall& call, const Ingredients& from,
                            absl::Span<Tensor> results) {
  Operator::Results returned;
  if (!call.op->Run(from, results, returned)) return false;
  if (call.keep) {
    nb::list objects;
    for (const auto& [tensor, integer] : returned) {
      objects.append(tensor ? torch_.ToObject(tensor.get()) : nb::cast(integer));
    }
    slots_[*call.keep] = returned.empty()       ? nb::none()
                         : returned.size() == 1 ? nb::object(objects[0])
                                                : nb::object(nb::tuple(objects));
  }
  for (int position : call.results) {
    if (position >= results.size()) continue;
    // Several of the graph's nodes may name one result.
    if (Handle& tensor = returned.at(position).tensor) {
      torch_.Conform(std::move(tensor), results[position]);
    }
  }
  return true;
}

void TorchHost::RunInPython(const ExternalCall& call, const Ingredients& from,
                            absl::Span<Tensor> results, bool trial) {
  absl::InlinedVector<nb::object, 12> objects;
  absl::InlinedVector<PyObject*, 12> arguments;
  if (trial) arguments.push_back(call.function.ptr());
  for (const Recipe& recipe : call.arguments) {
    arguments.push_back(objects.emplace_back(recipe.Build(from)).ptr());
  }
  const size_t positional = arguments.size() - (call.keywords ? nb::len(call.keywords) : 0);
  nb::object returned =
      Checked(PyObject_Vectorcall((trial ? call.attempt : call.function).ptr(), arguments.data(),
                                  positional, call.keywords.ptr()));
  if (trial) {
    call.route = nb::cast<bool>(returned[1]) ? Route::kPython : Route::kDirect;
    returned = nb::object(returned[0]);
  }

  const bool several = PyTuple_Check(returned.ptr()) || PyList_Check(returned.ptr());
  for (int position : call.results) {
    if (position >= results.size()) continue;
    nb::object result = several ? Checked(PySequence_GetItem(returned.ptr(), position)) : returned;
    results[position] = Hold(torch_.Conform(result, results[position]));
  }
  if (call.keep) slots_[*call.keep] = std::move(returned);
}

void TorchHost::Release(int input) {
  started_ = true;
  inputs_[input].owner.reset();
}

bool TorchHost::IsUnshared(int input) {
  return Guarded([&]() -> absl::StatusOr<bool> { return torch_.IsUnshared(inputs_[input]); })
      .value_or(false);
}

KeptCopy* TorchHost::KeptFor(int input) const {
  return kept_.empty() || kept_[input].is_none() ? nullptr : nb::inst_ptr<KeptCopy>(kept_[input]);
}

std::optional<Tensor> TorchHost::FindCopy(int input) {
  const KeptCopy* kept = KeptFor(input);
  return kept ? kept->tensor : std::nullopt;
}

void TorchHost::OfferCopy(int input, const Tensor& copy) {
  if (KeptCopy* kept = KeptFor(input)) kept->tensor = copy;
}

void TorchHost::OnCopy(const CopyInfo& copy) {
  if (recording_) copies_.push_back(copy);
}

void TorchHost::OnLaunch(const LaunchInfo& launch) {
  started_ = true;
  if (recording_) launches_.push_back(launch);
}

void TorchHost::BeginBlocking() {
  if (blocking_depth_++ == 0) unlocked_.emplace();
}

void TorchHost::EndBlocking() {
  if (--blocking_depth_ == 0) unlocked_.reset();
}

void TorchHost::Rethrow(const absl::Status& status) const {
  if (exception_) std::rethrow_exception(exception_);
  Raise(status);
}

}  // namespace crossfuse::python
