// A device whose every move a test directs. It runs the CPU plugin's kernels, but has memory of its
// own, three variants of each kernel, and a clock that only its launches advance.
#pragma once

#include <unistd.h>

#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "crossfuse/device.h"
#include "crossfuse/device_api/kernel.h"
#include "runtime/abi_call.h"

namespace crossfuse::test {

struct Script {
  // Counts down at each call of the function of that name, which fails when it reaches 0.
  std::map<std::string, int> countdowns;
  std::string seconds = "312";  // Each variant's time. "x" cannot launch and "c" cannot compile.
  // Variants past the first three are not candidates. Each is a neighbour of the one before it.
  bool has_neighbours = true;
  bool capturing = false;
  std::map<std::string, std::string> answers;  // To queries, in place of the CPU's.
  std::function<bool(const Kernel&)> refuses = [](const Kernel&) { return false; };
  // As on a GPU, a fault is then reported only by the next launch or wait.
  bool defers_faults = false;
  std::string flagged;

  double clock = 0;
  int waits = 0;
  std::string launched;  // The number of each variant.
  std::map<xf_executable*, int> variants;
  std::set<void*> first_buffers;

  bool Fails(const char* function, const xf_sink* error) {
    if (--countdowns[function] != 0) return false;
    const std::string message = absl::StrCat("injected into ", function);
    error->write(error->context, message.data(), message.size());
    return true;
  }

  xf_code TakeFault(const xf_sink* error) {
    if (flagged.empty()) return XF_OK;
    error->write(error->context, flagged.data(), flagged.size());
    flagged.clear();
    return XF_OUT_OF_RANGE;
  }
};

class StagedDevice {
 public:
  static inline Script script;

  // Kernels are cached by plugin, so each of these devices starts with none.
  explicit StagedDevice(Script first = {}) {
    static int count = 0;
    script = std::move(first);
    cpu_ = &FindPlugin("cpu").value()->table();
    xf_plugin table = *cpu_;
    table.name = (new std::string(absl::StrCat("staged", getpid(), "_", count++)))->c_str();
    table.query = Query;
    table.alloc = [](xf_device* device, int64_t size, void** base, const xf_sink* error) {
      return script.Fails("alloc", error) ? XF_INTERNAL : cpu_->alloc(device, size, base, error);
    };
    table.select = [](const xf_select_args* args, const xf_sink* variant, const xf_sink* error) {
      return script.Fails("select", error) ? XF_INTERNAL : Write(args, 1, variant, error);
    };
    table.compile = Compile;
    table.load = Load;
    table.prepare = [](xf_device* d, xf_executable* e, xf_prepare_args* a, const xf_sink* error) {
      return script.Fails("prepare", error) ? XF_INTERNAL : cpu_->prepare(d, e, a, error);
    };
    table.launch = Launch;
    table.synchronize = [](xf_device*, xf_stream, const xf_sink* error) -> xf_code {
      ++script.waits;
      return script.Fails("synchronize", error) ? XF_INTERNAL : script.TakeFault(error);
    };
    table.extension = Extension;
    // Like any plugin it is never unloaded, since the cache in memory outlives a test.
    static auto* const plugins = new std::vector<Plugin*>;
    device_ = plugins->emplace_back(new Plugin(table, ""))->Devices().value()[0];
  }

  Device* get() const { return device_; }

 private:
  static xf_code Query(xf_device* device, const char* key, const xf_sink* value,
                       const xf_sink* error) {
    if (const auto answer = script.answers.find(key); answer != script.answers.end()) {
      value->write(value->context, answer->second.data(), answer->second.size());
      return XF_OK;
    }
    return absl::string_view(key) == XF_QUERY_HOST_MEMORY ? XF_NOT_FOUND
                                                          : cpu_->query(device, key, value, error);
  }

  // A variant is the CPU's, with a digit after it.
  static xf_code Write(const xf_select_args* args, int count, const xf_sink* sink,
                       const xf_sink* error) {
    const absl::string_view bytes(static_cast<const char*>(args->kernel.data), args->kernel.size);
    if (script.refuses(Deserialize(bytes).value())) return xf_code{XF_UNSUPPORTED};
    std::string key;
    const StringSink own(key);
    const xf_code code = cpu_->select(args, &own, error);
    for (int i = 0; i < count; ++i) {
      const std::string variant = absl::StrCat(key, i);
      sink->write(sink->context, variant.data(), variant.size());
    }
    return code;
  }
  static int TakeDigit(xf_bytes& variant) {
    return static_cast<const char*>(variant.data)[--variant.size] - '0';
  }

  static xf_code Compile(const xf_compile_args* args, const xf_sink* error) {
    xf_compile_args own = *args;
    if (script.seconds[TakeDigit(own.variant)] == 'c') return XF_INTERNAL;
    {
      const std::lock_guard lock(mutex_);
      if (script.Fails("compile", error)) return XF_INTERNAL;
    }
    return cpu_->compile(&own, error);
  }

  static xf_code Load(xf_device* device, const xf_load_args* args, xf_executable** executable,
                      const xf_sink* error) {
    const std::lock_guard lock(mutex_);
    if (script.Fails("load", error)) return XF_INTERNAL;
    xf_load_args own = *args;
    const int variant = TakeDigit(own.variant);
    const xf_code code = cpu_->load(device, &own, executable, error);
    script.variants[*executable] = variant;
    return code;
  }

  static xf_code Launch(xf_device* device, xf_executable* executable, const xf_launch_args* args,
                        const xf_sink* error) {
    const int variant = script.variants[executable];
    if (script.Fails("launch", error) || script.seconds[variant] == 'x') return XF_INTERNAL;
    script.clock += 1e-3 * (script.seconds[variant] - '0');
    absl::StrAppend(&script.launched, variant);
    script.first_buffers.insert(args->buffers[0].base);
    if (!script.defers_faults) return cpu_->launch(device, executable, args, error);
    const xf_code earlier = script.TakeFault(error);
    const StringSink flag(script.flagged);
    cpu_->launch(device, executable, args, &flag);
    return earlier;
  }

  static const void* Extension(const char* name, uint32_t) {
    static constexpr xf_tuning_extension kTuning = {
        sizeof(xf_tuning_extension),
        [](const xf_select_args* args, const xf_sink* variants, const xf_sink* error) {
          return Write(args, 3, variants, error);
        },
        [](const xf_select_args*, xf_bytes variant, const xf_sink* variants, const xf_sink*) {
          const int digit = TakeDigit(variant);
          for (int other : {digit - 1, digit + 1}) {
            if (other < 0 || other >= std::ssize(script.seconds)) continue;
            const std::string key = absl::StrCat(
                absl::string_view(static_cast<const char*>(variant.data), variant.size), other);
            variants->write(variants->context, key.data(), key.size());
          }
          return xf_code{XF_OK};
        }};
    static constexpr xf_streams_extension kStreams = {
        .struct_size = sizeof(xf_streams_extension),
        .stream_is_capturing = [](xf_device*, xf_stream, int32_t* capturing,
                                  const xf_sink*) -> xf_code {
          *capturing = script.capturing;
          return XF_OK;
        },
        .event_create = [](xf_device*, xf_event* event, const xf_sink*) -> xf_code {
          *event = new double;
          return XF_OK;
        },
        .event_destroy = [](xf_device*, xf_event event) { delete static_cast<double*>(event); },
        .event_record = [](xf_device*, xf_event event, xf_stream, const xf_sink*) -> xf_code {
          *static_cast<double*>(event) = script.clock;
          return XF_OK;
        },
        .event_elapsed = [](xf_device*, xf_event start, xf_event end, double* seconds,
                            const xf_sink*) -> xf_code {
          ++script.waits;
          *seconds = *static_cast<double*>(end) - *static_cast<double*>(start);
          return XF_OK;
        }};
    // As a plugin has it that was built before the table grew.
    static constexpr xf_tuning_extension kShorter = {offsetof(xf_tuning_extension, neighbours),
                                                     kTuning.candidates, kTuning.neighbours};
    if (absl::string_view(name) == XF_EXTENSION_TUNING) {
      return script.has_neighbours ? &kTuning : &kShorter;
    }
    return absl::string_view(name) == XF_EXTENSION_STREAMS ? &kStreams : nullptr;
  }

  static inline const xf_plugin* cpu_ = nullptr;
  static inline std::mutex mutex_;  // Kernels are compiled and loaded side by side.
  Device* device_;
};

}  // namespace crossfuse::test
