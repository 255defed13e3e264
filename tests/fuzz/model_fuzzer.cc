// libFuzzer's entry to a saved model: reading it, unpacking its weights, and planning its graphs.
// That is all that a load and a call do with a file, short of running kernels.
#include <cstdlib>
#include <cstring>

#include "crossfuse/internal/planning.h"
#include "jit/precompiled_plans.h"
#include "model/file_header.h"
#include "model/packing.h"

namespace crossfuse {
namespace {

// The header is made to agree with the rest, or no change would get past its checksum.
Tensor WithValidHeader(absl::string_view bytes) {
  Tensor memory = Tensor::Empty(DType::kU8, {std::ssize(bytes)}).value();
  std::ranges::copy(bytes, static_cast<char*>(memory.data()));
  if (FileHeader header; bytes.size() >= sizeof(header)) {
    std::memcpy(&header, bytes.data(), sizeof(header));
    header.file_size = bytes.size();
    header.index_checksum = Checksum(bytes.substr(sizeof(header), header.index_size));
    std::memcpy(memory.data(), &header, sizeof(header));
  }
  return memory;
}

void Plan(const ModelContents& model, const SavedEntry& entry, absl::Span<const int64_t> sizes,
          int64_t panel) {
  const Graph graph = GraphFor(model, entry, panel);
  if (!graph.status().ok()) return;
  std::vector<Tensor> fixed;
  fixed.reserve(entry.tensors.size());
  for (uint32_t tensor : entry.tensors) fixed.push_back(LayoutFor(model.tensors[tensor], panel));
  PlanLaunches(graph, {InputsAt(graph, sizes, fixed)}).IgnoreError();
}

void Read(absl::string_view bytes) {
  const Tensor memory = WithValidHeader(bytes);
  const char* const file = static_cast<const char*>(memory.data());
  const auto model = ParseModel({file, bytes.size()}, memory.owner, bytes.size() % 4 == 3);
  if (!model.ok()) return;
  const int64_t panel = bytes.size() % 2 == 0 ? 16 : 0;
  for (const SavedTensor& tensor : model->tensors) {
    const char* const start = static_cast<const char*>(tensor.value.base);
    if (start && (start < file || tensor.value.span_bytes() > file + bytes.size() - start)) {
      std::abort();
    }
    ValueFor(tensor, 0).IgnoreError();
  }
  for (const SavedEntry& entry : model->entries) Plan(*model, entry, entry.example, panel);
  for (const SavedTarget& target : model->targets) {
    for (const SavedKernel& kernel : target.kernels) Checksum(kernel.artifact);
    if (target.plans.empty()) continue;
    const auto& [entry, plan] = target.plans.back();
    Plan(*model, model->entries[entry], plan.sizes, panel);
  }
}

}  // namespace
}  // namespace crossfuse

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  crossfuse::Read({reinterpret_cast<const char*>(data), size});
  return 0;
}
