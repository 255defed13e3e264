#include <algorithm>
#include <cstring>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/text.h"
#include "model/file_header.h"
#include "model/mapped_file.h"
#include "model_generated.h"

namespace crossfuse {
namespace {

template <typename... Parts>
absl::Status Damaged(const Parts&... parts) {
  return Invalid("the file is damaged: ", parts...);
}

absl::StatusOr<FileHeader> ReadHeader(absl::string_view bytes) {
  FileHeader header;
  const absl::string_view magic(header.magic.data(), header.magic.size());
  if (absl::StartsWith(bytes, "version https://git-lfs")) {
    return Invalid("it is a pointer of Git LFS; `git lfs pull` fetches the model");
  }
  if (!absl::StartsWith(bytes, kModelMagic)) return Invalid("it is not a saved model");
  if (bytes.size() < sizeof(header)) return Invalid("the file is truncated within its header");
  if (!absl::StartsWith(bytes, magic)) return Damaged("it was copied as text");
  std::memcpy(&header, bytes.data(), sizeof(header));
  if (header.version == 0 || header.version > kModelFormatVersion) {
    return absl::UnimplementedError(absl::StrCat("it has version ", header.version,
                                                 " of the format, and this release reads up to ",
                                                 kModelFormatVersion));
  }
  if (bytes.size() < header.file_size) {
    return Invalid("the file is truncated: it has ", bytes.size(), " of ", header.file_size,
                   " bytes");
  }
  if (bytes.size() > header.file_size) return Damaged("it goes on past its end");
  if (header.index_size > std::min<uint64_t>(bytes.size() - sizeof(header), INT32_MAX - 1) ||
      Checksum(bytes.substr(sizeof(header), header.index_size)) != header.index_checksum) {
    return Damaged("its index has the wrong checksum");
  }
  return header;
}

// FlatBuffers' verifier does not check that the elements are aligned.
template <typename List = std::vector<int64_t>>
List ReadLongs(const flatbuffers::Vector<int64_t>* saved) {
  List list(saved->size());
  if (!list.empty()) std::memcpy(list.data(), saved->Data(), sizeof(int64_t) * list.size());
  return list;
}

class Reader {
 public:
  Reader(absl::string_view index, absl::string_view data, std::shared_ptr<const void> owner,
         bool check_weights)
      : index_(index),
        data_(data),
        owner_(std::move(owner)),
        check_weights_(check_weights),
        budget_(kMostExpansion * (index.size() + data.size())) {}

  absl::StatusOr<ModelContents> Run() {
    flatbuffers::Verifier verifier(reinterpret_cast<const uint8_t*>(index_.data()), index_.size());
    if (!xfm::VerifyModelBuffer(verifier)) return Damaged("its index is malformed");
    const xfm::Model& root = *xfm::GetModel(index_.data());
    ModelContents model;
    for (const xfm::Tensor* tensor : *root.tensors()) {
      XF_ASSIGN_OR_RETURN(model.tensors.emplace_back(), Read(*tensor));
    }
    for (const xfm::Entry* entry : *root.entries()) {
      XF_ASSIGN_OR_RETURN(model.entries.emplace_back(), Read(*entry));
    }
    for (const xfm::Target* target : *root.targets()) {
      XF_ASSIGN_OR_RETURN(model.targets.emplace_back(), Read(*target));
    }
    for (uint32_t i = 0; root.routines() && i < root.routines()->size(); ++i) {
      XF_ASSIGN_OR_RETURN(model.routines.emplace_back(), Read(*root.routines()->Get(i)));
    }
    XF_RETURN_IF_ERROR(Verify(model));
    return model;
  }

 private:
  // Tables may share their parts, so a small file could otherwise ask for any amount of work.
  static constexpr uint64_t kMostExpansion = 64;

  absl::Status Spend(uint64_t bytes) {
    if (bytes > budget_) return Damaged("its index repeats itself");
    budget_ -= bytes;
    return absl::OkStatus();
  }

  absl::StatusOr<absl::string_view> Find(const xfm::Blob& blob) const {
    if (blob.offset() > data_.size() || blob.size() > data_.size() - blob.offset() ||
        blob.offset() % kBlobAlignment != 0) {
      return Damaged("its index points outside its data");
    }
    return data_.substr(blob.offset(), blob.size());
  }

  absl::StatusOr<SavedTensor> Read(const xfm::Tensor& saved) {
    XF_RETURN_IF_ERROR(Spend(saved.name()->size() + 8ULL * saved.sizes()->size() +
                             8ULL * saved.strides()->size()));
    SavedTensor tensor{saved.name()->str(), {}, saved.is_state()};
    tensor.packing.panel = saved.panel();
    if (const auto* order = saved.order()) {
      XF_RETURN_IF_ERROR(Spend(sizeof(int) * order->size()));
      tensor.packing.order.assign(order->begin(), order->end());
    }
    Tensor& value = tensor.value;
    value.dtype = static_cast<DType>(saved.dtype());
    if (std::ranges::count(kAllDTypes, value.dtype) == 0) {
      return Damaged(tensor.name, " has an unknown type");
    }
    value.sizes = ReadLongs<Sizes>(saved.sizes());
    value.strides = ReadLongs<Sizes>(saved.strides());
    XF_RETURN_IF_ERROR(WithContext(value.CheckLayout(), tensor.name));
    if (!saved.data()) return tensor;
    XF_ASSIGN_OR_RETURN(const absl::string_view bytes, Find(*saved.data()));
    if (std::ssize(bytes) != value.span_bytes()) return Damaged(tensor.name, " has the wrong size");
    if (tensor.packing.panel != 0) XF_RETURN_IF_ERROR(Spend(bytes.size()));  // It may be unpacked.
    if (check_weights_) {
      const auto [sum, fresh] = checksums_.try_emplace({bytes.data(), bytes.size()});
      XF_RETURN_IF_ERROR(Spend(fresh ? bytes.size() : 0));
      if (fresh) sum->second = Checksum(bytes);
      if (sum->second != saved.data()->checksum()) {
        return Damaged(tensor.name, " has the wrong checksum");
      }
    }
    value.base = const_cast<char*>(bytes.data());
    value.owner = std::const_pointer_cast<void>(owner_);
    return tensor;
  }

  absl::StatusOr<SavedEntry> Read(const xfm::Entry& saved) {
    XF_RETURN_IF_ERROR(Spend(uint64_t{saved.name()->size()} + saved.graph()->size() +
                             4ULL * saved.tensors()->size() + 8ULL * saved.example()->size()));
    absl::StatusOr<Graph> graph = ParseGraph({saved.graph()->data(), saved.graph()->size()});
    XF_RETURN_IF_ERROR(WithContext(graph.status(), "the graph of " + saved.name()->str()));
    return SavedEntry{saved.name()->str(),
                      *std::move(graph),
                      {saved.tensors()->begin(), saved.tensors()->end()},
                      ReadLongs(saved.example()),
                      saved.results(),
                      saved.routine()};
  }

  absl::StatusOr<SavedRoutine> Read(const xfm::Routine& saved) {
    const auto list = [](const flatbuffers::Vector<uint32_t>* numbers) {
      return std::vector<uint32_t>(numbers->begin(), numbers->end());
    };
    XF_RETURN_IF_ERROR(Spend(sizeof(SavedRoutine) + 4ULL * saved.results()->size()));
    SavedRoutine routine{saved.arguments(), {}, list(saved.results())};
    for (const xfm::Step* step : *saved.steps()) {
      XF_RETURN_IF_ERROR(Spend(sizeof(SavedStep) + 4ULL * step->callees()->size() +
                               4ULL * step->operands()->size() + 4ULL * step->symbols()->size()));
      routine.steps.push_back({static_cast<SavedStep::Kind>(step->kind()), list(step->callees()),
                               list(step->operands()), list(step->symbols()), step->carried()});
    }
    return routine;
  }

  absl::StatusOr<SavedPlan> Read(const xfm::Plan& saved) {
    XF_RETURN_IF_ERROR(Spend(sizeof(SavedPlan) + 8ULL * saved.sizes()->size()));
    PrecompiledPlan plan{ReadLongs(saved.sizes()), saved.general(), saved.library()};
    for (const flatbuffers::String* description : *saved.refused()) {
      XF_RETURN_IF_ERROR(Spend(sizeof(std::string) + description->size()));
      plan.refused.push_back(description->str());
    }
    for (const xfm::Variant* x : *saved.variants()) {
      XF_RETURN_IF_ERROR(Spend(sizeof(PrecompiledVariant) + x->description()->size() +
                               x->variant()->size() + 8ULL * x->symbols()->size() +
                               4ULL * x->alignments()->size()));
      plan.variants.push_back({x->description()->str(),
                               x->variant()->str(),
                               ReadLongs(x->symbols()),
                               {x->alignments()->begin(), x->alignments()->end()},
                               x->general()});
    }
    return SavedPlan{saved.entry(), std::move(plan)};
  }

  absl::StatusOr<SavedTarget> Read(const xfm::Target& saved) {
    XF_RETURN_IF_ERROR(Spend(uint64_t{saved.plugin()->size()} + saved.target()->size() +
                             saved.compiler()->size()));
    SavedTarget target{
        saved.plugin()->str(), saved.target()->str(), saved.compiler()->str(), {}, owner_};
    for (const xfm::Kernel* kernel : *saved.kernels()) {
      XF_RETURN_IF_ERROR(
          Spend(uint64_t{kernel->description()->size()} + kernel->variant()->size()));
      XF_ASSIGN_OR_RETURN(const absl::string_view artifact, Find(*kernel->artifact()));
      target.kernels.push_back({kernel->description()->str(), kernel->variant()->str(), artifact,
                                kernel->artifact()->checksum()});
    }
    if (!saved.plans()) return target;
    for (const xfm::Plan* plan : *saved.plans()) {
      XF_ASSIGN_OR_RETURN(target.plans.emplace_back(), Read(*plan));
    }
    return target;
  }

  const absl::string_view index_, data_;
  const std::shared_ptr<const void> owner_;
  const bool check_weights_;
  uint64_t budget_;
  absl::flat_hash_map<std::pair<const char*, size_t>, uint64_t> checksums_;
};

}  // namespace

absl::StatusOr<ModelContents> ParseModel(absl::string_view bytes,
                                         const std::shared_ptr<const void>& owner,
                                         bool check_weights) {
  XF_ASSIGN_OR_RETURN(const FileHeader header, ReadHeader(bytes));
  const uint64_t data = AlignBlob(sizeof(header) + header.index_size);
  return Reader(bytes.substr(sizeof(header), header.index_size),
                bytes.substr(std::min<uint64_t>(data, bytes.size())), owner, check_weights)
      .Run();
}

absl::StatusOr<ModelContents> ReadModel(const std::string& path, bool check_weights) {
  const absl::StatusOr<MappedFile> file = MapFile(path);
  XF_RETURN_IF_ERROR(WithContext(file.status(), path));
  absl::StatusOr<ModelContents> model = ParseModel(file->bytes, file->owner, check_weights);
  XF_RETURN_IF_ERROR(WithContext(model.status(), path));
  return model;
}

}  // namespace crossfuse
