#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <map>
#include <random>

#include "crossfuse/device_api/status.h"
#include "crossfuse/text.h"
#include "model/file_header.h"
#include "model_generated.h"

namespace crossfuse {
namespace {

// The blobs in the order of the file.
class Data {
 public:
  xfm::Blob Add(absl::string_view bytes, uint64_t checksum) {
    const auto [first, last] = by_checksum_.equal_range(checksum);
    for (auto it = first; it != last; ++it) {
      const auto& [offset, earlier] = blobs_[it->second];
      if (earlier == bytes) return {offset, bytes.size(), checksum};
    }
    by_checksum_.emplace(checksum, blobs_.size());
    blobs_.emplace_back(size_, bytes);
    return {std::exchange(size_, AlignBlob(size_ + bytes.size())), bytes.size(), checksum};
  }

  const std::vector<std::pair<uint64_t, absl::string_view>>& blobs() const { return blobs_; }
  uint64_t size() const { return size_; }

 private:
  std::vector<std::pair<uint64_t, absl::string_view>> blobs_;
  std::multimap<uint64_t, size_t> by_checksum_;
  uint64_t size_ = 0;
};

auto Add(flatbuffers::FlatBufferBuilder& b, const SavedPlan& saved) {
  const PrecompiledPlan& plan = saved.plan;
  std::vector<flatbuffers::Offset<xfm::Variant>> variants;
  for (const PrecompiledVariant& x : plan.variants) {
    const auto description = b.CreateSharedString(x.description);
    const auto variant = b.CreateSharedString(x.variant);
    const auto symbols = b.CreateVector(x.symbols);
    variants.push_back(xfm::CreateVariant(b, description, variant, symbols,
                                          b.CreateVector(x.alignments), x.general));
  }
  const auto sizes = b.CreateVector(plan.sizes);
  const auto refused = b.CreateVectorOfStrings(plan.refused);
  return xfm::CreatePlan(b, saved.entry, sizes, plan.general, plan.library, refused,
                         b.CreateVector(variants));
}

auto Add(flatbuffers::FlatBufferBuilder& b, const SavedTarget& target, Data& data) {
  std::vector<flatbuffers::Offset<xfm::Kernel>> kernels;
  for (const SavedKernel& kernel : target.kernels) {
    const xfm::Blob artifact = data.Add(kernel.artifact, kernel.checksum);
    const auto description = b.CreateSharedString(kernel.description);
    kernels.push_back(
        xfm::CreateKernel(b, description, b.CreateSharedString(kernel.variant), &artifact));
  }
  const auto plugin = b.CreateString(target.plugin), name = b.CreateString(target.target);
  const auto compiler = b.CreateString(target.compiler);
  std::vector<flatbuffers::Offset<xfm::Plan>> plans;
  plans.reserve(target.plans.size());
  for (const SavedPlan& plan : target.plans) plans.push_back(Add(b, plan));
  const auto listed = b.CreateVector(kernels);
  return xfm::CreateTarget(b, plugin, name, compiler, listed, b.CreateVector(plans));
}

auto Add(flatbuffers::FlatBufferBuilder& b, const SavedTensor& tensor, Data& data) {
  const Tensor& value = tensor.value;
  absl::string_view bytes;
  if (value.base)
    bytes = {static_cast<char*>(value.data()), static_cast<size_t>(value.span_bytes())};
  const bool zeros = tensor.is_state && bytes.find_first_not_of('\0') == bytes.npos;
  const xfm::Blob blob = zeros ? xfm::Blob() : data.Add(bytes, Checksum(bytes));
  const auto name = b.CreateString(tensor.name);
  const auto sizes = b.CreateVector(value.sizes.data(), value.sizes.size());
  const auto strides = b.CreateVector(value.strides.data(), value.strides.size());
  const auto& [panel, dims] = tensor.packing;
  const auto order = b.CreateVector(std::vector<uint8_t>(dims.begin(), dims.end()));
  return xfm::CreateTensor(b, name, static_cast<uint8_t>(value.dtype), sizes, strides,
                           zeros ? nullptr : &blob, tensor.is_state, panel, order);
}

auto Add(flatbuffers::FlatBufferBuilder& b, const SavedEntry& entry, Data&) {
  const auto name = b.CreateString(entry.name), graph = b.CreateString(PrintGraph(entry.graph));
  const auto tensors = b.CreateVector(entry.tensors);
  return xfm::CreateEntry(b, name, graph, tensors, b.CreateVector(entry.example), entry.results,
                          entry.routine);
}

auto Add(flatbuffers::FlatBufferBuilder& b, const SavedRoutine& routine, Data&) {
  std::vector<flatbuffers::Offset<xfm::Step>> steps;
  steps.reserve(routine.steps.size());
  for (const auto& [kind, callees, operands, symbols, carried] : routine.steps) {
    steps.push_back(xfm::CreateStepDirect(b, static_cast<uint8_t>(kind), &callees, &operands,
                                          &symbols, carried));
  }
  return xfm::CreateRoutineDirect(b, routine.arguments, &steps, &routine.results);
}

template <typename T>
auto AddAll(flatbuffers::FlatBufferBuilder& b, const std::vector<T>& all, Data& data) {
  std::vector<decltype(Add(b, all[0], data))> added;
  added.reserve(all.size());
  for (const T& each : all) added.push_back(Add(b, each, data));
  return b.CreateVector(added);
}

bool WriteAt(int file, uint64_t offset, absl::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(file, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno != EINTR) return false;
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
    offset += std::max<ssize_t>(written, 0);
  }
  return true;
}

bool WriteAll(int file, uint64_t version, absl::string_view index, const Data& data) {
  const uint64_t start = AlignBlob(sizeof(FileHeader) + index.size());
  const FileHeader header{.version = version,
                          .file_size = start + data.size(),
                          .index_size = index.size(),
                          .index_checksum = Checksum(index)};
  const auto write = [&](const auto& blob) {
    return WriteAt(file, start + blob.first, blob.second);
  };
  return WriteAt(file, 0, {reinterpret_cast<const char*>(&header), sizeof(header)}) &&
         WriteAt(file, sizeof(header), index) && std::ranges::all_of(data.blobs(), write) &&
         ftruncate(file, static_cast<off_t>(header.file_size)) == 0 && fsync(file) == 0;
}

}  // namespace

absl::Status WriteModel(const ModelContents& model, const std::string& path) {
  XF_RETURN_IF_ERROR(Verify(model));
  flatbuffers::FlatBufferBuilder b;
  Data data;
  const auto targets = AddAll(b, model.targets, data);
  const auto tensors = AddAll(b, model.tensors, data);
  const auto entries = AddAll(b, model.entries, data);
  const auto routines = AddAll(b, model.routines, data);
  xfm::FinishModelBuffer(b, xfm::CreateModel(b, tensors, entries, targets, routines));

  const auto failure = [&](absl::string_view why) {
    return Invalid("cannot write ", path, ": ", why);
  };
  // A link stays a link, and an older file's permissions stay too.
  std::error_code error;
  const std::filesystem::path real = std::filesystem::weakly_canonical(path, error);
  if (error) return failure(error.message());
  struct stat old = {};
  const bool replaces = stat(real.c_str(), &old) == 0;
  if (replaces && !S_ISREG(old.st_mode)) return failure("it is no regular file");
  if (replaces && access(real.c_str(), W_OK) != 0) return failure(std::strerror(errno));
  const std::filesystem::path partial =
      real.parent_path() / absl::StrCat(".crossfuse-", std::random_device()(), ".partial");
  const int file = open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file < 0) return failure(std::strerror(errno));
  const bool done =
      (!replaces || fchmod(file, old.st_mode & 0777) == 0) &&
      WriteAll(file, model.routines.empty() ? 1 : 2,
               {reinterpret_cast<const char*>(b.GetBufferPointer()), b.GetSize()}, data) &&
      rename(partial.c_str(), real.c_str()) == 0;
  const int cause = errno;
  close(file);
  if (done) return absl::OkStatus();
  unlink(partial.c_str());
  return failure(std::strerror(cause));
}

}  // namespace crossfuse
