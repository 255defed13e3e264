// The C functions of the ABI's table, each forwarding to the plugin's classes.
#include "crossfuse/device_api/plugin.h"

#include <algorithm>
#include <cstring>
#include <exception>
#include <new>

#include "crossfuse/device_api/status.h"

struct xf_device {
  std::unique_ptr<crossfuse::plugin::Device> device;
};

struct xf_executable {
  std::unique_ptr<crossfuse::plugin::Executable> executable;
  size_t symbol_count;
};

struct xf_recording {
  std::unique_ptr<crossfuse::plugin::Recording> recording;
};

namespace crossfuse::plugin {
namespace {

// This library is linked into each plugin, so there is one of these for each.
Plugin* the_plugin = nullptr;

void Write(const xf_sink* sink, absl::string_view bytes) {
  if (sink) sink->write(sink->context, bytes.data(), bytes.size());
}

absl::string_view View(xf_bytes bytes) {
  return {static_cast<const char*>(bytes.data), bytes.size};
}

absl::StatusOr<Kernel> ReadKernel(xf_bytes bytes) {
  XF_ASSIGN_OR_RETURN(Kernel kernel, Deserialize(View(bytes)));
  if (const uint32_t version = RequiredVersion(kernel); version > the_plugin->kernel_version()) {
    return absl::UnimplementedError(absl::StrCat("the kernel needs version ", version,
                                                 " of the format, and the plugin knows ",
                                                 the_plugin->kernel_version()));
  }
  return kernel;
}

template <typename Body>
xf_code Guarded(const xf_sink* error, Body body) {
  absl::Status status;
  try {
    status = body();
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("the host is out of memory");
  } catch (const std::exception& exception) {
    status = absl::InternalError(exception.what());
  }
  if (status.ok()) return XF_OK;
  Write(error, status.message());
  return static_cast<xf_code>(status.code());
}

xf_code DeviceCount(int32_t* count, const xf_sink* error) {
  *count = 0;
  Guarded(error, [&]() -> absl::Status {
    XF_ASSIGN_OR_RETURN(*count, the_plugin->DeviceCount());
    return absl::OkStatus();
  });
  return XF_OK;
}

xf_code DeviceOpen(int32_t index, xf_device** device, const xf_sink* error) {
  return Guarded(error, [&]() -> absl::Status {
    XF_ASSIGN_OR_RETURN(auto opened, the_plugin->Open(index));
    *device = new xf_device{std::move(opened)};
    return absl::OkStatus();
  });
}

xf_code Query(xf_device* device, const char* key, const xf_sink* value, const xf_sink* error) {
  return Guarded(error, [&]() -> absl::Status {
    absl::StatusOr<std::string> answer = absl::NotFoundError(key);
    if (absl::string_view(key) == XF_QUERY_FINGERPRINT) {
      answer = the_plugin->Fingerprint();
    } else {
      if (device) answer = device->device->Query(key);
      const absl::StatusOr<std::string> common = the_plugin->Query(key);
      if (absl::IsNotFound(answer.status()) && common.ok()) answer = common;
    }
    if (answer.ok()) Write(value, *answer);
    return answer.status();
  });
}

xf_code Alloc(xf_device* device, int64_t size, void** base, const xf_sink* error) {
  return Guarded(error, [&]() -> absl::Status {
    XF_ASSIGN_OR_RETURN(*base, device->device->Alloc(size));
    return absl::OkStatus();
  });
}

xf_code Copy(xf_device* device, xf_copy_kind kind, xf_pointer to, xf_pointer from, int64_t size,
             xf_stream stream, const xf_sink* error) {
  return Guarded(error, [&] { return device->device->Copy(kind, to, from, size, stream); });
}

template <auto kSelect>
xf_code Select(const xf_select_args* args, const xf_sink* variant, const xf_sink* error) {
  return Guarded(error, [&]() -> absl::Status {
    XF_ASSIGN_OR_RETURN(const Kernel kernel, ReadKernel(args->kernel));
    XF_ASSIGN_OR_RETURN(
        const std::string key,
        (the_plugin->*kSelect)(args->target, kernel, {args->symbols, kernel.symbols.size()},
                               {args->alignments, kernel.buffers.size()}));
    Write(variant, key);
    return absl::OkStatus();
  });
}

xf_code Compile(const xf_compile_args* args, const xf_sink* error) {
  return Guarded(error, [&]() -> absl::Status {
    XF_ASSIGN_OR_RETURN(const Kernel kernel, ReadKernel(args->kernel));
    XF_ASSIGN_OR_RETURN(
        const Compiled compiled,
        the_plugin->Compile(args->target, kernel, View(args->variant), args->source != nullptr));
    Write(args->artifact, compiled.artifact);
    Write(args->source, compiled.source);
    for (const auto& [key, value] : compiled.report) {
      Write(args->report, absl::StrCat(key, "=", value, "\n"));
    }
    return absl::OkStatus();
  });
}

xf_code Load(xf_device* device, const xf_load_args* args, xf_executable** executable,
             const xf_sink* error) {
  return Guarded(error, [&]() -> absl::Status {
    XF_ASSIGN_OR_RETURN(Kernel kernel, ReadKernel(args->kernel));
    const size_t symbol_count = kernel.symbols.size();
    XF_ASSIGN_OR_RETURN(auto loaded, device->device->Load(std::move(kernel), View(args->variant),
                                                          View(args->artifact)));
    *executable = new xf_executable{std::move(loaded), symbol_count};
    return absl::OkStatus();
  });
}

xf_code Prepare(xf_device*, xf_executable* executable, xf_prepare_args* args,
                const xf_sink* error) {
  return Guarded(error, [&]() -> absl::Status {
    XF_ASSIGN_OR_RETURN(const Prepared prepared,
                        executable->executable->Prepare({args->symbols, executable->symbol_count}));
    Write(args->record, prepared.record);
    args->workspace_size = prepared.workspace_size;
    args->device_kernels = prepared.device_kernels;
    return absl::OkStatus();
  });
}

// An earlier host's has fewer fields.
xf_launch_args Whole(const xf_launch_args* args) {
  xf_launch_args whole = {};
  std::memcpy(&whole, args, std::min<size_t>(args->struct_size, sizeof(whole)));
  return whole;
}

xf_code Launch(xf_device*, xf_executable* executable, const xf_launch_args* args,
               const xf_sink* error) {
  return Guarded(error, [&] {
    if (args->struct_size >= sizeof(*args)) return executable->executable->Launch(*args);
    return executable->executable->Launch(Whole(args));
  });
}

xf_code Synchronize(xf_device* device, xf_stream stream, const xf_sink* error) {
  return Guarded(error, [&] { return device->device->Synchronize(stream); });
}

// Stores what `body` makes of the device's streams.
template <typename Result, typename Body>
xf_code FromStreams(xf_device* device, Result* result, const xf_sink* error, Body body) {
  return Guarded(error, [&]() -> absl::Status {
    Streams* streams = device->device->streams();
    if (!streams) return absl::UnimplementedError("it has no streams or events of its own");
    XF_ASSIGN_OR_RETURN(*result, body(*streams));
    return absl::OkStatus();
  });
}

// Whoever holds a stream or an event got it from the device's Streams, so those exist.
constexpr xf_streams_extension kStreams = {
    .struct_size = sizeof(xf_streams_extension),
    .stream_create =
        [](xf_device* device, xf_stream* stream, const xf_sink* error) {
          return FromStreams(device, stream, error, [](Streams& s) { return s.CreateStream(); });
        },
    .stream_destroy = [](xf_device* device,
                         xf_stream stream) { device->device->streams()->DestroyStream(stream); },
    .stream_is_capturing =
        [](xf_device* device, xf_stream stream, int32_t* capturing, const xf_sink* error) {
          return FromStreams(device, capturing, error,
                             [&](Streams& s) { return s.IsCapturing(stream); });
        },
    .event_create =
        [](xf_device* device, xf_event* event, const xf_sink* error) {
          return FromStreams(device, event, error, [](Streams& s) { return s.CreateEvent(); });
        },
    .event_destroy = [](xf_device* device,
                        xf_event event) { device->device->streams()->DestroyEvent(event); },
    .event_record =
        [](xf_device* device, xf_event event, xf_stream stream, const xf_sink* error) {
          return Guarded(error, [&] { return device->device->streams()->Record(event, stream); });
        },
    .event_elapsed =
        [](xf_device* device, xf_event start, xf_event end, double* seconds, const xf_sink* error) {
          return FromStreams(device, seconds, error,
                             [&](Streams& s) { return s.ElapsedSeconds(start, end); });
        },
};

xf_code Candidates(const xf_select_args* args, const xf_sink* variants, const xf_sink* error) {
  return Guarded(error, [&]() -> absl::Status {
    XF_ASSIGN_OR_RETURN(const Kernel kernel, ReadKernel(args->kernel));
    XF_ASSIGN_OR_RETURN(
        const std::vector<std::string> keys,
        the_plugin->Candidates(args->target, kernel, {args->symbols, kernel.symbols.size()},
                               {args->alignments, kernel.buffers.size()}));
    for (const std::string& key : keys) Write(variants, key);
    return absl::OkStatus();
  });
}

xf_code Neighbours(const xf_select_args* args, xf_bytes variant, const xf_sink* variants,
                   const xf_sink* error) {
  return Guarded(error, [&]() -> absl::Status {
    XF_ASSIGN_OR_RETURN(const Kernel kernel, ReadKernel(args->kernel));
    XF_ASSIGN_OR_RETURN(
        const std::vector<std::string> keys,
        the_plugin->Neighbours(args->target, kernel, {args->symbols, kernel.symbols.size()},
                               {args->alignments, kernel.buffers.size()}, View(variant)));
    for (const std::string& key : keys) Write(variants, key);
    return absl::OkStatus();
  });
}

template <typename Body>
xf_code WithRecorder(xf_device* device, const xf_sink* error, Body body) {
  return Guarded(error, [&]() -> absl::Status {
    Recorder* recorder = device->device->recorder();
    return recorder ? body(*recorder) : absl::UnimplementedError("it cannot replay launches");
  });
}

xf_code Record(xf_device* device, xf_replay_mode mode, const xf_recorded_launch* launches,
               int32_t count, xf_recording** recording, const xf_sink* error) {
  return WithRecorder(device, error, [&](Recorder& recorder) -> absl::Status {
    std::vector<RecordedLaunch> list;
    for (const auto& [executable, args] : absl::MakeSpan(launches, count)) {
      list.push_back({executable->executable.get(), Whole(args)});
    }
    XF_ASSIGN_OR_RETURN(auto made, recorder.Record(mode, list));
    *recording = new xf_recording{std::move(made)};
    return absl::OkStatus();
  });
}

constexpr xf_replay_extension kReplay = {
    .struct_size = sizeof(xf_replay_extension),
    .check =
        [](xf_device* device, const xf_sink* error) {
          return WithRecorder(device, error, [](Recorder&) { return absl::OkStatus(); });
        },
    .variant =
        [](xf_device* device, xf_bytes variant, const xf_sink* replayed, const xf_sink* error) {
          return WithRecorder(device, error, [&](Recorder& recorder) {
            Write(replayed, recorder.Variant(View(variant)));
            return absl::OkStatus();
          });
        },
    .record = Record,
    .update =
        [](xf_device*, xf_recording* own, int32_t position, const xf_launch_args* args,
           const xf_sink* error) {
          return Guarded(error, [&] { return own->recording->Update(position, Whole(args)); });
        },
    .launch =
        [](xf_device*, xf_recording* own, xf_stream stream, int32_t* failed, const xf_sink* error) {
          return Guarded(error, [&] { return own->recording->Launch(stream, *failed); });
        },
    .destroy = [](xf_device*, xf_recording* own) { delete own; },
};

xf_code LoadMatmul(xf_device* device, const xf_matmul_args* args, xf_executable** executable,
                   const xf_sink* error) {
  return Guarded(error, [&]() -> absl::Status {
    XF_ASSIGN_OR_RETURN(auto loaded, device->device->LoadMatmul(*args));
    *executable = new xf_executable{std::move(loaded), 0};
    return absl::OkStatus();
  });
}

xf_code AllocMapped(xf_device* device, int64_t size, void** host, void** base,
                    const xf_sink* error) {
  return Guarded(error, [&]() -> absl::Status {
    XF_ASSIGN_OR_RETURN(const MappedMemory memory, device->device->AllocMapped(size));
    *host = memory.host;
    *base = memory.base;
    return absl::OkStatus();
  });
}

const void* Extension(const char* text, uint32_t version) {
  static constexpr xf_tuning_extension kTuning = {sizeof(xf_tuning_extension), Candidates,
                                                  Neighbours};
  static constexpr xf_general_extension kGeneral = {sizeof(xf_general_extension),
                                                    Select<&Plugin::SelectGeneral>};
  static constexpr xf_library_extension kLibrary = {sizeof(xf_library_extension), LoadMatmul};
  static constexpr xf_checks_extension kChecks = {sizeof(xf_checks_extension), AllocMapped};
  const absl::string_view name = text;
  if (version != 1) return nullptr;
  if (name == XF_EXTENSION_STREAMS) return &kStreams;
  if (name == XF_EXTENSION_TUNING) return &kTuning;
  if (name == XF_EXTENSION_GENERAL && the_plugin->has_general_variants()) return &kGeneral;
  if (name == XF_EXTENSION_LIBRARY && the_plugin->has_library()) return &kLibrary;
  if (name == XF_EXTENSION_CHECKS) return &kChecks;
  if (name == XF_EXTENSION_REPLAY) return &kReplay;
  return nullptr;
}

}  // namespace

absl::Status FaultStatus(uint32_t flag) {
  if (flag & kFaultIndex) return absl::OutOfRangeError("an index is out of range");
  if (flag & kFaultDivision) return absl::OutOfRangeError("an integer was divided by zero");
  return absl::OkStatus();
}

xf_code Export(const xf_host* host, Plugin* (*create)(const xf_host&), const xf_plugin** table,
               const xf_sink* error) {
  return Guarded(error, [&]() -> absl::Status {
    if (host->min_version > XF_ABI_VERSION || host->max_version < XF_ABI_VERSION) {
      return absl::UnimplementedError(absl::StrCat("the plugin speaks ABI version ", XF_ABI_VERSION,
                                                   ", and the host ", host->min_version, " to ",
                                                   host->max_version));
    }
    static const xf_plugin kTable = {
        .struct_size = sizeof(xf_plugin),
        .version = XF_ABI_VERSION,
        .kernel_version = (the_plugin = create(*host))->kernel_version(),
        .name = the_plugin->name(),
        .device_count = DeviceCount,
        .device_open = DeviceOpen,
        .device_close = [](xf_device* device) { delete device; },
        .query = Query,
        .alloc = Alloc,
        .free = [](xf_device* device, void* base) { device->device->Free(base); },
        .copy = Copy,
        .select = Select<&Plugin::Select>,
        .compile = Compile,
        .load = Load,
        .unload = [](xf_device*, xf_executable* executable) { delete executable; },
        .prepare = Prepare,
        .launch = Launch,
        .synchronize = Synchronize,
        .extension = Extension,
    };
    *table = &kTable;
    return absl::OkStatus();
  });
}

}  // namespace crossfuse::plugin
