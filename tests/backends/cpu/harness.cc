#include "backends/cpu/harness.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <stdexcept>

#include "absl/strings/str_split.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::cpu_test {
namespace {

int thread_count = 1;
int parallel_call_count = 0;

void ParallelFor(int64_t count, void (*body)(int64_t, int64_t, void*), void* context) {
  ++parallel_call_count;
  for (int thread = thread_count - 1; thread >= 0; --thread) {
    const int64_t begin = count * thread / thread_count, end = count * (thread + 1) / thread_count;
    if (begin < end) body(begin, end, context);
  }
}

struct Text {
  std::string text;
  xf_sink sink{&text, [](void* context, const void* data, size_t size) {
                 static_cast<std::string*>(context)->append(static_cast<const char*>(data), size);
               }};

  absl::Status Status(xf_code code) const { return {static_cast<absl::StatusCode>(code), text}; }
};

xf_bytes Bytes(const std::string& text) { return {text.data(), text.size()}; }

struct Cpu {
  Cpu() {
    static const xf_host host{sizeof(xf_host), XF_ABI_VERSION,
                              XF_ABI_VERSION,  [] { return thread_count; },
                              ParallelFor,     [](const char*) {}};
    void* library = dlopen(CPU_PLUGIN_PATH, RTLD_NOW);
    if (!library) throw std::runtime_error(dlerror());
    const auto get = reinterpret_cast<xf_get_plugin_fn>(dlsym(library, XF_GET_PLUGIN_SYMBOL));
    Text error, answer;
    if (get(&host, &table, &error.sink) || table->device_open(0, &device, &error.sink) ||
        table->query(device, XF_QUERY_TARGET, &answer.sink, &error.sink)) {
      throw std::runtime_error(error.text);
    }
    target = answer.text;
  }

  const xf_plugin* table = nullptr;
  xf_device* device = nullptr;
  std::string target;
};

const Cpu& TheCpu() {
  static const Cpu cpu;
  return cpu;
}

const char* TargetOrOwn(const std::string& target) {
  static const std::string own = TestTarget();
  return (target.empty() ? own : target).c_str();
}

absl::StatusOr<std::string> Compile(const Kernel& kernel, const std::string& variant,
                                    const std::string& target, bool source) {
  const std::string bytes = Serialize(kernel);
  Text artifact, text, error;
  const xf_compile_args args{sizeof(args),   TargetOrOwn(target), Bytes(bytes),
                             Bytes(variant), &artifact.sink,      source ? &text.sink : nullptr};
  XF_RETURN_IF_ERROR(error.Status(TheCpu().table->compile(&args, &error.sink)));
  return source ? text.text : artifact.text;
}

absl::StatusOr<std::shared_ptr<xf_executable>> Load(const Kernel& kernel,
                                                    const std::string& variant,
                                                    const std::string& artifact) {
  const std::string bytes = Serialize(kernel);
  const xf_load_args args{sizeof(args), Bytes(bytes), Bytes(variant), Bytes(artifact)};
  xf_executable* executable = nullptr;
  Text error;
  XF_RETURN_IF_ERROR(
      error.Status(TheCpu().table->load(TheCpu().device, &args, &executable, &error.sink)));
  return std::shared_ptr<xf_executable>(
      executable, [](xf_executable* e) { TheCpu().table->unload(TheCpu().device, e); });
}

}  // namespace

Builder::Builder(const std::vector<int64_t>& extents, int parallel, bool symbolic) {
  kernel.sections.emplace_back().parallel = parallel;
  for (int64_t extent : extents) {
    if (symbolic) {
      kernel.symbols.push_back(Expr::Symbol(static_cast<int>(symbols.size())));
      symbols.push_back(extent);
    }
    section().extents.push_back(symbolic ? kernel.symbols.back() : Expr(extent));
  }
}

Expr Builder::Dense(const std::vector<int>& axes) const {
  Expr index = 0;
  for (int i : axes) index = index * extent(i) + axis(i);
  return index;
}

int32_t Builder::Load(DType dtype, const Expr& index, Guard guard) {
  kernel.buffers.push_back({dtype, Access::kRead});
  return builder().Load(std::ssize(kernel.buffers) - 1, dtype, index, std::move(guard));
}

Expr Builder::Indirect(const Expr& index, const Expr& limit) {
  return Expr::Value(builder().CheckIndex(Load(DType::kI64, index), limit), limit);
}

Store& Builder::Write(int32_t value, const Expr& index, Store::Scope scope) {
  kernel.buffers.push_back({section().body[value].dtype, Access::kWrite});
  section().stores.push_back(
      {scope, static_cast<int32_t>(kernel.buffers.size()) - 1, index, value});
  return section().stores.back();
}

void Builder::Overwrite(int32_t load, int32_t value) {
  const Instr& instr = section().body[load];
  kernel.buffers[instr.ref].access = Access::kReadWrite;
  section().stores.push_back({Store::Scope::kElement, instr.ref, instr.index, value});
}

Memory::Memory(DType dtype, int64_t size, bool guard_end) : dtype_(dtype), size_(size) {
  const int64_t page = sysconf(_SC_PAGESIZE), bytes = size * ByteSize(dtype);
  const int64_t usable = (bytes + page - 1) / page * page, total = usable + 2 * page;
  void* start = mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mapping_.reset(static_cast<char*>(start), [total](char* p) { munmap(p, total); });
  mprotect(mapping_.get() + page, usable, PROT_READ | PROT_WRITE);
  data_ = mapping_.get() + page + (guard_end ? usable - bytes : 0);
}

double Memory::Get(int64_t i) const {
  Literal literal{dtype_};
  std::memcpy(&literal.bits, data_ + i * ByteSize(dtype_), ByteSize(dtype_));
  return IsFloat(dtype_) ? literal.AsDouble() : static_cast<double>(literal.AsInt());
}

void Memory::Set(int64_t i, double value) {
  const Literal literal = Literal::FromDouble(dtype_, value);
  std::memcpy(data_ + i * ByteSize(dtype_), &literal.bits, ByteSize(dtype_));
}

const std::string& DeviceTarget() { return TheCpu().target; }

std::string TestTarget() {
  const std::vector<std::string> parts = absl::StrSplit(DeviceTarget(), ':');
  return absl::StrCat(parts[0], ":", parts[1], ":", parts[2]);
}

absl::StatusOr<std::vector<std::string>> Candidates(const Kernel& kernel,
                                                    const std::vector<int64_t>& symbols,
                                                    const std::string& target) {
  const std::string bytes = Serialize(kernel);
  const std::vector<int32_t> alignments(kernel.buffers.size(), 1);
  const xf_select_args args{sizeof(args), TargetOrOwn(target), Bytes(bytes), symbols.data(),
                            alignments.data()};
  std::vector<std::string> keys;
  const xf_sink sink{&keys, [](void* list, const void* data, size_t size) {
                       static_cast<decltype(keys)*>(list)->emplace_back(
                           static_cast<const char*>(data), size);
                     }};
  const auto* tuning =
      static_cast<const xf_tuning_extension*>(TheCpu().table->extension(XF_EXTENSION_TUNING, 1));
  Text error;
  XF_RETURN_IF_ERROR(error.Status(tuning->candidates(&args, &sink, &error.sink)));
  return keys;
}

absl::StatusOr<std::string> Select(const Kernel& kernel, const std::vector<int64_t>& symbols,
                                   const std::string& target) {
  const std::string bytes = Serialize(kernel);
  const std::vector<int32_t> alignments(kernel.buffers.size(), 1);
  const xf_select_args args{sizeof(args), TargetOrOwn(target), Bytes(bytes), symbols.data(),
                            alignments.data()};
  Text variant, error;
  XF_RETURN_IF_ERROR(error.Status(TheCpu().table->select(&args, &variant.sink, &error.sink)));
  return variant.text;
}

absl::StatusOr<std::string> Source(const Kernel& kernel, const std::string& variant,
                                   const std::string& target) {
  return Compile(kernel, variant, target, /*source=*/true);
}

absl::StatusOr<std::string> Artifact(const Kernel& kernel, const std::string& variant,
                                     const std::string& target) {
  return Compile(kernel, variant, target, /*source=*/false);
}

absl::Status LoadArtifact(const Kernel& kernel, const std::string& variant,
                          const std::string& artifact) {
  return Load(kernel, variant, artifact).status();
}

absl::StatusOr<Runner> Runner::Create(const Kernel& kernel, const std::vector<int64_t>& symbols,
                                      const std::string& target, std::string variant) {
  if (variant.empty()) {
    XF_ASSIGN_OR_RETURN(variant, Select(kernel, symbols, target));
  }
  Runner runner;
  XF_ASSIGN_OR_RETURN(const std::string artifact, Compile(kernel, variant, target, false));
  XF_ASSIGN_OR_RETURN(runner.executable_, Load(kernel, variant, artifact));
  Text record, error;
  xf_prepare_args args{sizeof(args), symbols.data(), &record.sink};
  XF_RETURN_IF_ERROR(error.Status(
      TheCpu().table->prepare(TheCpu().device, runner.executable_.get(), &args, &error.sink)));
  runner.record_ = record.text;
  runner.workspace_size_ = args.workspace_size;
  return runner;
}

absl::Status Runner::Run(const std::vector<Memory>& buffers, int threads,
                         int64_t run_input_bytes) const {
  thread_count = threads;
  parallel_call_count = 0;
  std::vector<xf_pointer> pointers;
  for (const Memory& buffer : buffers) pointers.push_back({buffer.data<char>(), 0});
  const Memory workspace(DType::kU8, workspace_size_);
  std::memset(workspace.data<char>(), 0xff, workspace_size_);
  xf_launch_args args{
      sizeof(args), Bytes(record_), pointers.data(), nullptr, {workspace.data<char>(), 0}};
  args.run_input_bytes = run_input_bytes;
  Text error;
  return error.Status(
      TheCpu().table->launch(TheCpu().device, executable_.get(), &args, &error.sink));
}

int Runner::parallel_calls() { return parallel_call_count; }

}  // namespace crossfuse::cpu_test
