// A whole plugin: one device with memory of its own. xf_plugin.h has the contract of each method.
#include "crossfuse/device_api/plugin.h"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "crossfuse/device_api/status.h"
#include "machine.h"

namespace crossfuse_example {
namespace {

namespace xf = crossfuse;

class Executable final : public xf::plugin::Executable {
 public:
  Executable(xf::Kernel kernel, std::atomic<uint32_t>& faults)
      : kernel_(std::move(kernel)), faults_(faults) {}

  // Once for each shape: work out here whatever depends on the sizes, such as a grid.
  absl::StatusOr<xf::plugin::Prepared> Prepare(absl::Span<const int64_t> symbols) const override {
    const auto* bytes = reinterpret_cast<const char*>(symbols.data());
    return xf::plugin::Prepared{.record = {bytes, bytes + symbols.size() * sizeof(int64_t)}};
  }

  // A driver would queue the work on args.stream and return.
  absl::Status Launch(const xf_launch_args& args) const override {
    const auto* symbols = static_cast<const int64_t*>(args.record.data);
    faults_ |= Run(kernel_, {symbols, kernel_.symbols.size()}, args.buffers, args.scalars);
    return absl::OkStatus();
  }

 private:
  const xf::Kernel kernel_;
  std::atomic<uint32_t>& faults_;
};

class Device final : public xf::plugin::Device {
 public:
  absl::StatusOr<std::string> Query(absl::string_view key) override {
    if (key == XF_QUERY_NAME) return "Example interpreter";
    if (key == XF_QUERY_TARGET) return "example";  // Select and Compile get this, and no device.
    return absl::NotFoundError(key);
  }

  absl::StatusOr<void*> Alloc(int64_t size) override {
    void* base = std::aligned_alloc(64, (size / 64 + 1) * 64);
    if (base == nullptr) return absl::ResourceExhaustedError("the device's memory is full");
    return base;
  }
  void Free(void* base) override { std::free(base); }

  absl::Status Copy(xf_copy_kind, xf_pointer to, xf_pointer from, int64_t size,
                    xf_stream) override {
    if (size > 0) std::memcpy(Address(to), Address(from), size);
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<xf::plugin::Executable>> Load(
      xf::Kernel, absl::string_view, absl::string_view artifact) override {
    XF_ASSIGN_OR_RETURN(xf::Kernel kernel, xf::Deserialize(artifact));
    return std::make_unique<Executable>(std::move(kernel), faults_);
  }

  // A bad index or a division by zero is reported once, by whoever waits next.
  absl::Status Synchronize(xf_stream) override {
    return xf::plugin::FaultStatus(faults_.exchange(0));
  }

 private:
  std::atomic<uint32_t> faults_ = 0;
};

class Plugin final : public xf::plugin::Plugin {
 public:
  explicit Plugin(const xf_host&) {}

  const char* name() const override { return "example"; }
  bool has_library() const override { return false; }

  // Open your driver here, and not before. An error means no devices, and is shown as the reason.
  absl::StatusOr<int> DeviceCount() override { return 1; }

  absl::StatusOr<std::unique_ptr<xf::plugin::Device>> Open(int index) override {
    if (index != 0) return absl::NotFoundError("there is only device 0");
    return std::make_unique<Device>();
  }

  // Your compiler's version, so that the host's cache notices an upgrade.
  absl::StatusOr<std::string> Fingerprint() override { return "1"; }

  // Names the choices that depend on sizes and alignments. This device has none to make.
  absl::StatusOr<std::string> Select(absl::string_view, const xf::Kernel& kernel,
                                     absl::Span<const int64_t>,
                                     absl::Span<const int32_t>) override {
    for (const xf::Section& section : kernel.sections) {
      for (const xf::Instr& instr : section.body) {
        if (instr.kind == xf::Instr::Kind::kOp && instr.op == xf::Op::kPhilox) {
          return absl::UnimplementedError("the example has no random number generator");
        }
      }
    }
    return "plain";
  }

  // The host caches the artifact on disk. Here the machine code is the description itself.
  absl::StatusOr<xf::plugin::Compiled> Compile(absl::string_view, const xf::Kernel& kernel,
                                               absl::string_view, bool want_source) override {
    return xf::plugin::Compiled{.artifact = xf::Serialize(kernel),
                                .source = want_source ? xf::ToString(kernel) : ""};
  }
};

}  // namespace
}  // namespace crossfuse_example

XF_DEFINE_PLUGIN(crossfuse_example::Plugin)
