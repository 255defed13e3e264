#include "run/abi.h"

#include <cstring>
#include <future>
#include <numeric>
#include <system_error>
#include <vector>

#include "crossfuse/conformance/case_host.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/planning.h"
#include "run/fenced_host.h"

namespace crossfuse::conformance {
namespace {

struct Subject {
  const Graph& graph;
  const CaseArguments& arguments;
  Device& device;
  PlannedLaunch launch;
  std::string kernel;

  const xf_plugin& table() const { return device.plugin().table(); }
  absl::StatusOr<std::string> Select(absl::string_view description) const {
    return device.plugin().Select(device.target(), description, launch.symbols, launch.alignments);
  }
};

absl::Status Expect(bool holds, absl::string_view problem) {
  return holds ? absl::OkStatus() : absl::DataLossError(problem);
}

constexpr xf_sink kDiscard = {nullptr, [](void*, const void*, size_t) {}};

absl::Status Queries(const Subject& s) {
  for (const char* key : {XF_QUERY_NAME, XF_QUERY_TARGET}) {
    XF_ASSIGN_OR_RETURN(const std::string answer, s.device.Query(key));
    XF_RETURN_IF_ERROR(Expect(!answer.empty(), absl::StrCat("the ", key, " is empty")));
  }
  XF_ASSIGN_OR_RETURN(const std::string first, s.device.plugin().Fingerprint());
  XF_ASSIGN_OR_RETURN(const std::string second, s.device.plugin().Fingerprint());
  XF_RETURN_IF_ERROR(Expect(!first.empty() && first == second, "the fingerprint is not stable"));
  return Expect(absl::IsNotFound(s.device.Query("no such key").status()),
                "an unknown key must give XF_NOT_FOUND");
}

absl::Status BadDeviceIndex(const Subject& s) {
  int32_t count = 0;
  XF_RETURN_IF_ERROR(
      Expect(s.table().device_count(&count, &kDiscard) == XF_OK, "device_count failed"));
  for (const int32_t index : {-1, count}) {
    xf_device* device = nullptr;
    XF_RETURN_IF_ERROR(Expect(s.table().device_open(index, &device, &kDiscard) != XF_OK,
                              absl::StrCat("device ", index, " does not exist, but it opened")));
  }
  return absl::OkStatus();
}

absl::Status UnknownExtension(const Subject& s) {
  return Expect(s.table().extension == nullptr || s.table().extension("no such", 1) == nullptr,
                "an unknown extension must give null");
}

absl::Status Allocation(const Subject& s) {
  for (const int64_t size : {1, 63, 4097, 3 << 20}) {
    void* base = nullptr;
    const xf_code code = s.table().alloc(s.device.handle(), size, &base, &kDiscard);
    const std::string problem = absl::StrCat("cannot allocate ", size, " bytes");
    if (code == XF_OUT_OF_MEMORY) return absl::ResourceExhaustedError(problem);
    XF_RETURN_IF_ERROR(Expect(code == XF_OK, problem));
    const bool aligned = reinterpret_cast<uintptr_t>(base) % 64 == 0;
    s.table().free(s.device.handle(), base);
    XF_RETURN_IF_ERROR(Expect(aligned || !s.device.host_memory(), "memory is not aligned to 64"));
  }
  void* base = nullptr;
  return Expect(
      s.table().alloc(s.device.handle(), int64_t{1} << 60, &base, &kDiscard) == XF_OUT_OF_MEMORY,
      "asking for 2^60 bytes must give XF_OUT_OF_MEMORY");
}

// Each kind of copy, at odd offsets, with no wait between them.
absl::Status Copies(const Subject& s) {
  constexpr int64_t kBytes = 1000;
  std::vector<uint8_t> source(kBytes), zeros(kBytes, 0), result(kBytes, 1);
  std::iota(source.begin(), source.end(), 1);
  XF_ASSIGN_OR_RETURN(const std::shared_ptr<void> a, s.device.Allocate(kBytes));
  XF_ASSIGN_OR_RETURN(const std::shared_ptr<void> b, s.device.Allocate(kBytes));
  XF_RETURN_IF_ERROR(s.device.Copy(XF_COPY_TO_DEVICE, {b.get(), 0}, {zeros.data(), 0}, kBytes));
  XF_RETURN_IF_ERROR(s.device.Copy(XF_COPY_TO_DEVICE, {a.get(), 3}, {source.data(), 5}, 901));
  XF_RETURN_IF_ERROR(s.device.Copy(XF_COPY_ON_DEVICE, {b.get(), 17}, {a.get(), 4}, 899));
  XF_RETURN_IF_ERROR(s.device.Copy(XF_COPY_TO_HOST, {result.data(), 1}, {b.get(), 1}, kBytes - 1));
  XF_RETURN_IF_ERROR(s.device.Synchronize());
  std::vector<uint8_t> expected = zeros;
  expected[0] = 1;
  std::memcpy(&expected[17], &source[6], 899);
  return Expect(result == expected, "the copies moved the wrong bytes");
}

absl::Status RepeatableCompile(const Subject& s) {
  XF_ASSIGN_OR_RETURN(const std::string variant, s.Select(s.kernel));
  XF_ASSIGN_OR_RETURN(const std::string again, s.Select(s.kernel));
  XF_RETURN_IF_ERROR(Expect(variant == again, "select gave two answers for the same sizes"));
  const auto compile = [&] {
    return s.device.plugin().Compile(s.device.target(), s.kernel, variant, /*with_source=*/false);
  };
  auto elsewhere = std::async(std::launch::async, compile);
  XF_ASSIGN_OR_RETURN(const CompiledKernel first, compile());
  XF_ASSIGN_OR_RETURN(const CompiledKernel second, elsewhere.get());
  return Expect(first.artifact == second.artifact, "compiling twice gave different artifacts");
}

absl::Status DamagedKernel(const Subject& s) {
  XF_ASSIGN_OR_RETURN(const std::string variant, s.Select(s.kernel));
  for (const std::string& damaged :
       {std::string(), s.kernel.substr(0, s.kernel.size() / 2), std::string(256, '\xA5')}) {
    const absl::Status status =
        s.device.plugin().Compile(s.device.target(), damaged, variant, false).status();
    XF_RETURN_IF_ERROR(Expect(!status.ok(), "compile accepted bytes that are not a kernel"));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> RunOnce(const Program& program, const CaseArguments& arguments) {
  CaseHost host(*program.device());
  CaseArguments placed = arguments;
  for (Tensor& input : placed.inputs) {
    XF_ASSIGN_OR_RETURN(input, host.Place(input));
  }
  XF_ASSIGN_OR_RETURN(const std::vector<Tensor> outputs, program.Run(placed.View(), &host));
  std::string bytes;
  for (const Tensor& output : outputs) {
    XF_ASSIGN_OR_RETURN(const Tensor on_host, Download(output));
    bytes.append(static_cast<const char*>(on_host.data()), on_host.span_bytes());
  }
  return bytes;
}

absl::Status ConcurrentLaunches(const Subject& s) {
  XF_ASSIGN_OR_RETURN(const std::unique_ptr<Program> program, Program::Create(s.graph, &s.device));
  std::vector<std::future<absl::StatusOr<std::string>>> runs(8);
  for (auto& run : runs) {
    run = std::async(std::launch::async, [&] { return RunOnce(*program, s.arguments); });
  }
  for (auto& run : runs) run.wait();
  XF_ASSIGN_OR_RETURN(const std::string alone, RunOnce(*program, s.arguments));
  for (auto& run : runs) {
    XF_ASSIGN_OR_RETURN(const std::string together, run.get());
    XF_RETURN_IF_ERROR(Expect(together == alone, "launches from several threads interfere"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckAbi(absl::string_view name, const Graph& graph, const CaseArguments& arguments,
                      Device& device) {
  constexpr std::pair<absl::string_view, absl::Status (*)(const Subject&)> kChecks[] = {
      {"queries", Queries},
      {"bad_device_index", BadDeviceIndex},
      {"unknown_extension", UnknownExtension},
      {"allocation", Allocation},
      {"copies", Copies},
      {"repeatable_compile", RepeatableCompile},
      {"damaged_kernel", DamagedKernel},
      {"concurrent_launches", ConcurrentLaunches}};
  XF_ASSIGN_OR_RETURN(const auto launches,
                      PlanLaunches(graph, arguments.View(), {}, &device.plugin(), device.target()));
  if (launches.empty()) return Invalid("an ABI check needs a graph that launches a kernel");
  for (const auto& [known, check] : kChecks) {
    if (known != name) continue;
    try {
      return check({graph, arguments, device, launches[0], Serialize(launches[0].kernel)});
    } catch (const std::system_error& error) {
      return absl::ResourceExhaustedError(absl::StrCat("cannot start a thread: ", error.what()));
    }
  }
  return Invalid("there is no ABI check called '", name, "'");
}

}  // namespace crossfuse::conformance
