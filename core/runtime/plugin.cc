#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "absl/strings/str_split.h"
#include "crossfuse/device.h"
#include "crossfuse/device_api/status.h"
#include "runtime/abi_call.h"
#include "runtime/capabilities.h"

namespace crossfuse {

struct Plugin::State {
  bool simulated = false;
  std::once_flag opened;
  std::vector<std::unique_ptr<Device>> devices;
  absl::Status problem;
};

Plugin::Plugin(const xf_plugin& table, std::string path)
    : table_(table), path_(std::move(path)), state_(std::make_unique<State>()) {
  const char* list = std::getenv("CROSSFUSE_SIMULATE");
  for (absl::string_view entry : absl::StrSplit(list ? list : "", absl::ByAnyChar(", :"))) {
    state_->simulated |= entry == name();
  }
}

Plugin::~Plugin() = default;

bool Plugin::simulated() const { return state_->simulated; }

absl::StatusOr<std::vector<Device*>> Plugin::Devices() {
  std::call_once(state_->opened, [&] {
    int32_t count = 0;
    std::string reason;
    const StringSink sink(reason);
    if (table_.device_count(&count, &sink) != XF_OK) count = 0;
    state_->problem = absl::UnavailableError(reason.empty() ? "it found no device" : reason);
    for (int index = 0; index < count; ++index) {
      absl::StatusOr<std::unique_ptr<Device>> device = Device::Open(*this, index);
      if (device.ok()) {
        state_->devices.push_back(*std::move(device));
      } else {
        state_->problem = device.status();
      }
    }
  });
  if (state_->devices.empty()) return state_->problem;
  std::vector<Device*> devices;
  for (const auto& device : state_->devices) devices.push_back(device.get());
  return devices;
}

Capabilities Plugin::capabilities(const std::string& target) const {
  return AskCapabilities(table_, nullptr, target);
}

bool Plugin::has_library() const {
  return FindExtension<xf_library_extension>(table_, XF_EXTENSION_LIBRARY) != nullptr;
}

bool Plugin::has_general_variants() const {
  return FindExtension<xf_general_extension>(table_, XF_EXTENSION_GENERAL) != nullptr;
}

absl::StatusOr<std::string> Plugin::Fingerprint() const {
  std::string value;
  const StringSink sink(value);
  XF_RETURN_IF_ERROR(CallAbi(name(), table_.query, nullptr, XF_QUERY_FINGERPRINT, &sink));
  return value;
}

static absl::StatusOr<std::string> SelectWith(decltype(xf_plugin::select) select,
                                              absl::string_view plugin, const std::string& target,
                                              absl::string_view kernel,
                                              absl::Span<const int64_t> symbols,
                                              absl::Span<const int32_t> alignments) {
  const xf_select_args args{sizeof(args), target.c_str(), Bytes(kernel), symbols.data(),
                            alignments.data()};
  std::string variant;
  const StringSink sink(variant);
  XF_RETURN_IF_ERROR(CallAbi(plugin, select, &args, &sink));
  return variant;
}

absl::StatusOr<std::string> Plugin::Select(const std::string& target, absl::string_view kernel,
                                           absl::Span<const int64_t> symbols,
                                           absl::Span<const int32_t> alignments) const {
  return SelectWith(table_.select, name(), target, kernel, symbols, alignments);
}

absl::StatusOr<std::string> Plugin::SelectGeneral(const std::string& target,
                                                  absl::string_view kernel,
                                                  absl::Span<const int64_t> typical,
                                                  absl::Span<const int32_t> alignments) const {
  const auto* general = FindExtension<xf_general_extension>(table_, XF_EXTENSION_GENERAL);
  if (!general) return absl::UnimplementedError(absl::StrCat(name(), " has no general variants"));
  return SelectWith(general->select, name(), target, kernel, typical, alignments);
}

absl::StatusOr<CompiledKernel> Plugin::Compile(const std::string& target, absl::string_view kernel,
                                               absl::string_view variant, bool with_source) const {
  CompiledKernel compiled;
  const StringSink artifact(compiled.artifact), source(compiled.source), report(compiled.report);
  const xf_compile_args args{sizeof(args),   target.c_str(), Bytes(kernel),
                             Bytes(variant), &artifact,      with_source ? &source : nullptr,
                             &report};
  XF_RETURN_IF_ERROR(CallAbi(name(), table_.compile, &args));
  return compiled;
}

}  // namespace crossfuse
