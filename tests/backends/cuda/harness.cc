#include "backends/cuda/harness.h"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <random>

#include "absl/strings/str_replace.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/xf_plugin.h"
#include "example/machine.h"

namespace crossfuse::test {
namespace {

class Text {
 public:
  const xf_sink* sink() const { return &sink_; }
  xf_bytes bytes() const { return {value.data(), value.size()}; }
  std::string value;

 private:
  xf_sink sink_ = {&value, [](void* text, const void* data, size_t size) {
                     static_cast<std::string*>(text)->append(static_cast<const char*>(data), size);
                   }};
};

template <typename Function, typename... Arguments>
absl::Status Call(Function function, Arguments... arguments) {
  Text error;
  const xf_code code = function(arguments..., error.sink());
  return absl::Status(static_cast<absl::StatusCode>(code), error.value);
}

struct Session {
  const xf_plugin* plugin = nullptr;
  xf_device* device = nullptr;
  std::map<std::string, xf_executable*> executables;  // By description and variant.
};

absl::StatusOr<Session> Open() {
  void* library = dlopen(CUDA_PLUGIN, RTLD_NOW);
  if (library == nullptr) return absl::NotFoundError(dlerror());
  static const xf_host host = {sizeof(xf_host), XF_ABI_VERSION, XF_ABI_VERSION};
  Session s;
  XF_RETURN_IF_ERROR(Call(reinterpret_cast<xf_get_plugin_fn>(dlsym(library, XF_GET_PLUGIN_SYMBOL)),
                          &host, &s.plugin));
  XF_RETURN_IF_ERROR(Call(s.plugin->device_open, 0, &s.device));
  return s;
}

std::vector<std::string> Encode(const Kernel& kernel, const Arrays& arrays) {
  std::vector<std::string> bytes(arrays.size());
  for (int i = 0; i < bytes.size(); ++i) {
    const DType dtype = kernel.buffers[i].dtype;
    for (double x : arrays[i]) {
      const uint64_t bits = Literal::FromDouble(dtype, x).bits;
      bytes[i].append(reinterpret_cast<const char*>(&bits), ByteSize(dtype));
    }
  }
  return bytes;
}

Arrays Decode(const Kernel& kernel, const std::vector<std::string>& bytes) {
  Arrays arrays(bytes.size());
  for (int i = 0; i < bytes.size(); ++i) {
    Literal literal = {kernel.buffers[i].dtype};
    const int size = ByteSize(literal.dtype);
    for (size_t offset = 0; offset < bytes[i].size(); offset += size) {
      std::memcpy(&literal.bits, &bytes[i][offset], size);
      arrays[i].push_back(literal.AsDouble());
    }
  }
  return arrays;
}

absl::StatusOr<Session>& SharedSession() {
  static auto* const session = new absl::StatusOr<Session>(Open());
  return *session;
}

int64_t OffsetOf(const Case& c, const Buffer& buffer) {
  return buffer.access == Access::kRead ? c.misalignment * ByteSize(buffer.dtype) : 0;
}

// Calls the plugin's select, or a function of the same form.
absl::Status Select(decltype(xf_plugin::select) function, const Case& c, const xf_sink* keys) {
  const std::string description = Serialize(c.kernel);
  std::vector<int32_t> alignments;
  for (const Buffer& buffer : c.kernel.buffers) {
    alignments.push_back(1 << std::countr_zero(static_cast<uint64_t>(64 | OffsetOf(c, buffer))));
  }
  const xf_select_args args = {sizeof(args),
                               c.target.c_str(),
                               {description.data(), description.size()},
                               c.symbols.data(),
                               alignments.data()};
  return Call(function, &args, keys);
}

absl::StatusOr<xf_executable*> Build(Session& s, const Case& c, std::string& variant) {
  const std::string description = Serialize(c.kernel);
  const xf_bytes kernel = {description.data(), description.size()};
  Text key, artifact;
  key.value = c.variant;
  if (key.value.empty()) XF_RETURN_IF_ERROR(Select(s.plugin->select, c, key.sink()));
  if (c.force_wide_indices) absl::StrReplaceAll({{" axis=", " wide axis="}}, &key.value);
  variant = key.value;
  xf_executable*& executable = s.executables[description + variant];
  if (executable != nullptr) return executable;
  const xf_compile_args compile = {sizeof(compile), c.target.c_str(), kernel, key.bytes(),
                                   artifact.sink()};
  XF_RETURN_IF_ERROR(Call(s.plugin->compile, &compile));
  const xf_load_args load = {sizeof(load), kernel, key.bytes(), artifact.bytes()};
  XF_RETURN_IF_ERROR(Call(s.plugin->load, s.device, &load, &executable));
  return executable;
}

}  // namespace

// Sizes each buffer by the greatest index into it, so that the simulator sees any overrun.
Arrays MakeInputs(const Case& c) {
  Arrays arrays(c.kernel.buffers.size());
  const auto reach = [&](int buffer, const Expr& index) {
    bool empty = false;
    const Expr bound = Substitute(index, [&](const Expr& variable) -> Expr {
      if (variable.var().kind == VarKind::kSymbol) return c.symbols[variable.var().index];
      const int64_t limit = Evaluate(variable.limit(), c.symbols);
      empty |= limit == 0;
      const int number = variable.var().index;
      return variable.var().kind == VarKind::kAxis ? Expr::Axis(number, limit)
                                                   : Expr::Value(number, limit);
    });
    if (!empty && std::ssize(arrays[buffer]) <= bound.max()) arrays[buffer].resize(bound.max() + 1);
  };
  for (const Section& section : c.kernel.sections) {
    for (const Instr& instr : section.body) {
      if (instr.kind == Instr::Kind::kLoad) reach(instr.ref, instr.index);
    }
    for (const Store& store : section.stores) reach(store.buffer, store.index);
  }
  std::minstd_rand random(1);
  for (int i = 0; i < arrays.size(); ++i) {
    const int range = c.kernel.buffers[i].dtype == DType::kBool ? 2 : 7;
    for (double& x : arrays[i]) x = static_cast<double>(random() % range);
  }
  return arrays;
}

absl::StatusOr<Outcome> Launch(const Case& c) {
  absl::StatusOr<Session>& session = SharedSession();
  XF_RETURN_IF_ERROR(session.status());
  XF_RETURN_IF_ERROR(Verify(c.kernel));
  const xf_plugin& plugin = *session->plugin;
  xf_device* device = session->device;
  Outcome outcome = {.before = c.inputs.empty() ? MakeInputs(c) : c.inputs};
  XF_ASSIGN_OR_RETURN(xf_executable * executable, Build(*session, c, outcome.variant));
  Text record;
  xf_prepare_args prepare = {sizeof(prepare), c.symbols.data(), record.sink()};
  XF_RETURN_IF_ERROR(Call(plugin.prepare, device, executable, &prepare));
  outcome.device_kernels = prepare.device_kernels;

  std::vector<std::string> bytes = Encode(c.kernel, outcome.before);
  std::vector<xf_pointer> buffers(bytes.size());
  for (int i = 0; i < bytes.size(); ++i) {
    if (bytes[i].empty()) continue;
    buffers[i].offset = OffsetOf(c, c.kernel.buffers[i]);
    XF_RETURN_IF_ERROR(
        Call(plugin.alloc, device, buffers[i].offset + bytes[i].size(), &buffers[i].base));
    XF_RETURN_IF_ERROR(Call(plugin.copy, device, XF_COPY_TO_DEVICE, buffers[i],
                            xf_pointer{bytes[i].data()}, bytes[i].size(), nullptr));
  }
  const std::vector<char> aligned(record.value.begin(), record.value.end());
  xf_launch_args launch = {sizeof(launch), {aligned.data(), aligned.size()}, buffers.data()};
  if (prepare.workspace_size > 0) {
    XF_RETURN_IF_ERROR(Call(plugin.alloc, device, prepare.workspace_size, &launch.workspace.base));
  }
  absl::Status status = Call(plugin.launch, device, executable, &launch);
  for (int i = 0; i < bytes.size(); ++i) {
    status.Update(Call(plugin.copy, device, XF_COPY_TO_HOST, xf_pointer{bytes[i].data()},
                       buffers[i], bytes[i].size(), nullptr));
  }
  status.Update(Call(plugin.synchronize, device, nullptr));
  buffers.push_back(launch.workspace);
  for (const xf_pointer& buffer : buffers) {
    if (buffer.base != nullptr) plugin.free(device, buffer.base);
  }
  XF_RETURN_IF_ERROR(WithContext(status, outcome.variant));
  outcome.after = Decode(c.kernel, bytes);
  return outcome;
}

Arrays Interpret(const Kernel& kernel, const std::vector<int64_t>& symbols, const Arrays& before) {
  std::vector<std::string> bytes = Encode(kernel, before);
  std::vector<xf_pointer> buffers;
  for (std::string& buffer : bytes) buffers.push_back({buffer.data()});
  crossfuse_example::Run(kernel, symbols, buffers.data(), nullptr);
  return Decode(kernel, bytes);
}

std::string Check(const Case& c, double tolerance) {
  const absl::StatusOr<Outcome> outcome = Launch(c);
  if (!outcome.ok()) {
    ADD_FAILURE() << outcome.status();
    return "";
  }
  const Arrays expected = Interpret(c.kernel, c.symbols, outcome->before);
  for (int buffer = 0; buffer < expected.size(); ++buffer) {
    for (int i = 0; i < expected[buffer].size(); ++i) {
      const double want = expected[buffer][i], got = outcome->after[buffer][i];
      if (want == got || std::abs(want - got) <= tolerance * std::max(std::abs(want), 1.0) ||
          (std::isnan(want) && std::isnan(got))) {
        continue;
      }
      ADD_FAILURE() << outcome->variant << ": b" << buffer << "[" << i << "] is " << got << ", not "
                    << want << "\n"
                    << ToString(c.kernel) << testing::PrintToString(c.symbols);
      break;
    }
  }
  return outcome->variant;
}

std::vector<std::string> Candidates(const Case& c) {
  const auto* tuning = static_cast<const xf_tuning_extension*>(
      SharedSession().value().plugin->extension(XF_EXTENSION_TUNING, 1));
  std::vector<std::string> keys;
  const xf_sink sink = {&keys, [](void* list, const void* data, size_t size) {
                          static_cast<std::vector<std::string>*>(list)->emplace_back(
                              static_cast<const char*>(data), size);
                        }};
  EXPECT_EQ(Select(tuning->candidates, c, &sink), absl::OkStatus());
  return keys;
}

}  // namespace crossfuse::test
