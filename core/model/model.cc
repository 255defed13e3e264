#include "crossfuse/model.h"

#include <algorithm>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_join.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/model_file.h"
#include "crossfuse/internal/planning.h"
#include "crossfuse/program.h"
#include "model/host_copy.h"
#include "model/packing.h"
#include "model/routines.h"
#include "model/state_memory.h"
#include "runtime/executables.h"

namespace crossfuse {
namespace {

class SavedKernels : public KernelStore {
 public:
  SavedKernels(const Device& device, SavedTarget target)
      : device_(device), target_(std::move(target)) {
    for (const SavedKernel& kernel : target_.kernels) {
      kernels_.try_emplace({kernel.description, kernel.variant}, &kernel);
    }
  }

  std::optional<absl::string_view> Find(const Device& device,
                                        const KernelVariant& request) const override {
    const auto it = kernels_.find(Key(request.kernel, request.variant));
    if (&device != &device_ || it == kernels_.end()) return std::nullopt;
    const SavedKernel& kernel = *it->second;
    if (Checksum(kernel.artifact) != kernel.checksum) return std::nullopt;
    return kernel.artifact;
  }

 private:
  using Key = std::pair<absl::string_view, absl::string_view>;
  const Device& device_;
  const SavedTarget target_;
  absl::flat_hash_map<Key, const SavedKernel*> kernels_;
};

EntryPoint Describe(const ModelContents& model, const SavedEntry& saved) {
  const Graph& graph = saved.graph;
  EntryPoint entry{saved.name};
  for (Value x : absl::MakeSpan(graph.inputs()).first(saved.arguments())) {
    entry.inputs.push_back({graph.node(x).name, graph.Describe(x)});
  }
  const SavedEntry& last = LastGraph(model, saved);
  for (Value x : absl::MakeSpan(last.graph.outputs()).first(last.results))
    entry.outputs.push_back({"", last.graph.Describe(x)});
  return entry;
}

absl::StatusOr<std::unique_ptr<Program>> MakeProgram(const ModelContents& contents, size_t number,
                                                     SavedTarget* target, Device* device) {
  const int64_t panel = device->capabilities().contraction_panel;
  const SavedEntry& entry = contents.entries[number];
  const auto precompiled = std::make_shared<Precompiled>();
  if (target) precompiled->target = target->target;
  for (uint32_t tensor : entry.tensors) {
    precompiled->fixed.push_back(LayoutFor(contents.tensors[tensor], panel));
  }
  for (SavedPlan& saved : target ? absl::MakeSpan(target->plans) : absl::Span<SavedPlan>()) {
    if (saved.entry == number) precompiled->plans.push_back(std::move(saved.plan));
  }
  return Program::Create(GraphFor(contents, entry, panel), device, {.precompiled = precompiled});
}

// Weights go where the device can read them. Those with the same bytes still share them.
absl::Status PlaceWeights(std::vector<SavedTensor>& tensors, Device* device) {
  absl::flat_hash_map<std::pair<void*, int64_t>, Tensor> uploaded;
  for (SavedTensor& tensor : tensors) {
    const bool was_packed = tensor.packing.panel != 0;
    Tensor& value = tensor.value;
    XF_ASSIGN_OR_RETURN(value, ValueFor(tensor, device->capabilities().contraction_panel));
    tensor.packing = {};
    if (tensor.is_state || device->host_memory()) continue;
    Tensor own;
    Tensor& copy = was_packed ? own : uploaded[{value.base, value.span_bytes()}];
    if (!copy.device) {
      XF_ASSIGN_OR_RETURN(copy, value.CopyTo(device));
    }
    value = {value.dtype, value.sizes, value.strides, copy.base, 0, device, copy.owner};
  }
  return absl::OkStatus();
}

class StateHost : public Host {
 public:
  StateHost(std::vector<Tensor>& arenas, std::vector<LaunchInfo>* launches)
      : arenas_(arenas), launches_(launches) {}

  absl::StatusOr<Tensor> AllocateArena(int64_t bytes, Device* device) override {
    const auto is_idle = [](const Tensor& arena) { return arena.owner.use_count() == 1; };
    for (const Tensor& arena : arenas_) {
      if (is_idle(arena) && arena.device == device && arena.sizes[0] >= bytes) return arena;
    }
    std::erase_if(arenas_, is_idle);
    XF_ASSIGN_OR_RETURN(Tensor arena, Host::AllocateArena(bytes, device));
    return arenas_.emplace_back(std::move(arena));
  }

  void OnLaunch(const LaunchInfo& launch) override {
    if (launches_) launches_->push_back(launch);
  }

 private:
  std::vector<Tensor>& arenas_;
  std::vector<LaunchInfo>* launches_;
};

}  // namespace

struct Model::Impl {
  struct Entry {
    std::unique_ptr<Program> program;
    std::vector<uint32_t> tensors;
    int arguments, routine;
    uint32_t results;
  };

  // Where tensors live. Null stands for the host.
  Device* home() const { return device->host_memory() ? nullptr : device; }

  absl::StatusOr<size_t> Find(absl::string_view name) const {
    const auto it =
        name.empty() ? signatures.begin() : std::ranges::find(signatures, name, &EntryPoint::name);
    if (it != signatures.end()) return it - signatures.begin();
    const auto add_name = [](std::string* out, const EntryPoint& entry) { *out += entry.name; };
    return Invalid("the model has no entry point '", name, "'; it has ",
                   absl::StrJoin(signatures, ", ", add_name));
  }

  Device* device = nullptr;
  std::vector<SavedTensor>
      tensors;  // Weights are at home, and the state's first values on the host.
  std::vector<EntryPoint> signatures;
  std::vector<Entry> entries;  // Those with signatures come first.
  std::vector<SavedRoutine> routines;
  std::shared_ptr<const KernelStore> kernels;
};

Model::Model(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Model::~Model() = default;
Device* Model::device() const { return impl_->device; }
const std::vector<EntryPoint>& Model::entries() const { return impl_->signatures; }

absl::StatusOr<std::shared_ptr<const Model>> Model::Load(const std::string& path, Device* device,
                                                         const LoadOptions& options) {
  if (!device) return Invalid("a model needs a device");
  XF_ASSIGN_OR_RETURN(ModelContents contents, ReadModel(path, options.check_weights));
  auto impl = std::make_unique<Impl>(device);
  SavedTarget* target = nullptr;
  if (options.use_kernels) {
    XF_ASSIGN_OR_RETURN(target, ChooseTarget(contents.targets, *device, path));
  }
  for (const SavedEntry& entry : contents.entries) {
    XF_ASSIGN_OR_RETURN(auto program, MakeProgram(contents, impl->entries.size(), target, device));
    if (!entry.name.empty()) impl->signatures.push_back(Describe(contents, entry));
    impl->entries.push_back(
        {std::move(program), entry.tensors, entry.arguments(), entry.routine, entry.results});
  }
  impl->routines = std::move(contents.routines);
  impl->tensors = std::move(contents.tensors);
  XF_RETURN_IF_ERROR(PlaceWeights(impl->tensors, device));
  if (target) {
    impl->kernels = std::make_shared<SavedKernels>(*device, std::move(*target));
    AddKernelStore(impl->kernels);
  }
  return std::shared_ptr<const Model>(new Model(std::move(impl)));
}

ModelState::ModelState(std::shared_ptr<const Model> model) : model_(std::move(model)) {}
ModelState::~ModelState() = default;

absl::StatusOr<std::unique_ptr<ModelState>> ModelState::Create(std::shared_ptr<const Model> model) {
  if (!model) return Invalid("a state needs a model");
  std::unique_ptr<ModelState> state(new ModelState(std::move(model)));
  XF_RETURN_IF_ERROR(state->Reset());
  return state;
}

absl::Status ModelState::Reset() {
  std::vector<Tensor> first;
  for (const SavedTensor& tensor : model_->impl_->tensors) first.push_back(tensor.value);
  return Take(first);
}

absl::StatusOr<std::unique_ptr<ModelState>> ModelState::Copy() const {
  std::unique_ptr<ModelState> copy(new ModelState(model_));
  XF_RETURN_IF_ERROR(copy->Take(tensors_));
  return copy;
}

// Shares the weights among these, and copies the state. After an error, nothing has changed.
absl::Status ModelState::Take(absl::Span<const Tensor> values) {
  const Model::Impl& model = *model_->impl_;
  std::vector<Tensor> tensors(values.begin(), values.end());
  std::vector<Tensor*> state;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (model.tensors[i].is_state) state.push_back(&tensors[i]);
  }
  XF_RETURN_IF_ERROR(CopyState(state, model.home()));
  tensors_ = std::move(tensors);
  inputs_.clear();
  for (size_t i = 0; i < model.entries.size(); ++i) {
    std::vector<Tensor>& inputs = inputs_.emplace_back(model.entries[i].arguments);
    for (uint32_t number : model.entries[i].tensors) inputs.push_back(tensors_[number]);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Tensor>> ModelState::Run(absl::string_view entry,
                                                    absl::Span<const Tensor> inputs,
                                                    std::vector<LaunchInfo>* launches) {
  const Model::Impl& model = *model_->impl_;
  XF_ASSIGN_OR_RETURN(const size_t number, model.Find(entry));
  const EntryPoint& signature = model.signatures[number];
  if (inputs.size() != signature.inputs.size()) {
    const auto add_port = [](std::string* out, const EntryPoint::Port& port) {
      absl::StrAppend(out, port.name, ": ", port.type);
    };
    return Invalid(signature.name, " takes (", absl::StrJoin(signature.inputs, ", ", add_port),
                   "), and was given ", inputs.size(), inputs.size() == 1 ? " input" : " inputs");
  }
  std::vector<Tensor>& all = inputs_[number];
  const absl::Cleanup forget = [&] { std::fill_n(all.begin(), inputs.size(), Tensor()); };
  const Program& program = *model.entries[number].program;
  std::ranges::copy(inputs, all.begin());
  bool to_host = model.home() != nullptr;
  for (size_t i = 0; i < inputs.size(); ++i) {
    to_host &= !inputs[i].device;
    if (inputs[i].device) continue;
    XF_RETURN_IF_ERROR(WithContext(inputs[i].CheckLayout(), signature.inputs[i].name));
    // The saved kernels take row-major inputs. One that is wrong anyway is not worth a copy.
    if (!IsRowMajor(inputs[i])) {
      XF_RETURN_IF_ERROR(BindSymbols(program.graph(), {all}).status());
      XF_ASSIGN_OR_RETURN(all[i], RowMajorCopy(inputs[i]));
    }
    if (model.home()) {
      XF_ASSIGN_OR_RETURN(all[i], all[i].CopyTo(model.home()));
    }
  }
  StateHost host(arenas_, launches);
  const auto run_graph = [&](uint32_t own, absl::Span<const Tensor> given,
                             absl::Span<const std::pair<uint32_t, int64_t>> sizes) {
    const Model::Impl::Entry& part = model.entries[own];
    std::vector<Tensor> tensors = inputs_[own];
    std::ranges::copy(given, tensors.begin());
    std::vector<std::optional<int64_t>> symbols(part.program->graph().symbols().size());
    for (const auto& [symbol, value] : sizes) symbols[symbol] = value;
    absl::StatusOr<std::vector<Tensor>> outputs = part.program->Run({tensors, {}, symbols}, &host);
    if (outputs.ok()) outputs->resize(part.results);
    return outputs;
  };
  const int routine = model.entries[number].routine;
  XF_ASSIGN_OR_RETURN(std::vector<Tensor> results,
                      routine < 0
                          ? program.Run({all}, &host)
                          : RunRoutine(model.routines, routine,
                                       {all.begin(), all.begin() + std::ssize(inputs)}, run_graph));
  results.resize(signature.outputs.size());
  for (size_t i = 0; i < results.size() && to_host; ++i) {
    XF_ASSIGN_OR_RETURN(results[i], results[i].CopyTo(nullptr));
  }
  return results;
}

}  // namespace crossfuse
