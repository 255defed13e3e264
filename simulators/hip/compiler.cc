// hiprtc's entry points, which compile for the host, and comgr's list of architectures.
#include <amd_comgr.h>
#include <hip/hip_version.h>
#include <hip/hiprtc.h>
#include <regex.h>

#include <algorithm>
#include <cstring>
#include <iterator>
#include <string_view>

#include "crossfuse/simulator/fault.h"
#include "crossfuse/simulator/host_code.h"
#include "prelude.h"

namespace crossfuse::hipsim {
namespace {

using absl::StrFormat;
using simulator::Fail;

constexpr std::string_view kIsaPrefix = "amdgcn-amd-amdhsa--";
constexpr const char* kIsas[] = {"amdgcn-amd-amdhsa--gfx90a", "amdgcn-amd-amdhsa--gfx942",
                                 "amdgcn-amd-amdhsa--gfx1100", "amdgcn-amd-amdhsa--gfx1201"};

struct Program {
  std::string source;
  simulator::HostCode code;
};

Program& Get(hiprtcProgram handle) {
  if (handle == nullptr) Fail(HIPRTC_ERROR_INVALID_PROGRAM, "the program is null");
  return *reinterpret_cast<Program*>(handle);
}

template <typename Body>
hiprtcResult Entry(Body body, const char* function = __builtin_FUNCTION()) {
  return simulator::Guarded<hiprtcResult>("HIP", function, body);
}

// Replaces each line that has `keyword` and matches `pattern` by what `rewrite` makes of its
// groups.
template <typename Rewrite>
void RewriteLines(std::string& text, const char* keyword, const char* pattern, Rewrite rewrite) {
  regex_t regex;
  regcomp(&regex, pattern, REG_EXTENDED);
  for (size_t at = text.find(keyword); at != text.npos; at = text.find(keyword, at)) {
    const size_t begin = text.rfind('\n', at) + 1;
    std::string line = text.substr(begin, text.find('\n', at) - begin);
    const size_t length = line.size();
    regmatch_t groups[8];
    if (regexec(&regex, line.c_str(), std::size(groups), groups, 0) == 0) {
      const auto group = [&](int i) {
        return groups[i].rm_so < 0
                   ? ""
                   : line.substr(groups[i].rm_so, groups[i].rm_eo - groups[i].rm_so);
      };
      line.replace(groups[0].rm_so, groups[0].rm_eo - groups[0].rm_so, rewrite(group));
      text.replace(begin, length, line);
    }
    at = begin + line.size();
  }
  regfree(&regex);
}

// The host's C++ has no place for an array in shared memory, so its declaration becomes a request
// to the machine. After the source comes a record of each kernel.
std::string Translate(std::string source, std::string_view architecture) {
  int arrays = 0;
  RewriteLines(
      source, "__shared__",
      R"((extern )?__shared__ (__attribute__\(\(aligned\(([0-9]+)\)\)\) )?(\w+) (\w+)\[([^]]*)\];)",
      [&](auto group) {
        return StrFormat(
            "%1$s* const %2$s = (%1$s*)__sim_shared(%3$d, sizeof(%1$s) * (%4$s + 0), %5$s);",
            group(4), group(5), group(1).empty() ? arrays++ : -1, group(6),
            group(3).empty() ? "alignof(" + group(4) + ")" : group(3));
      });
  std::string records =
      StrFormat("\nextern \"C\" const char __sim_architecture[] = \"%s\";\n", architecture);
  RewriteLines(source, "__global__",
               R"(extern "C" __global__ void (__launch_bounds__\(([0-9]+)[^)]*\) )?(\w+)\()",
               [&](auto group) {
                 records += StrFormat("__SIM_KERNEL(%s, %s)\n", group(3),
                                      group(2).empty() ? "1024" : group(2));
                 return group(0);
               });
  return kPrelude + source + records;
}

void Compile(Program& program, int count, const char* const* given) {
  // Without optimization a kernel compiles several times faster, and each access is still there.
  std::vector<std::string> options = {
      "-O0",
      "-fsanitize=thread",
      "-fno-sanitize-link-runtime",
      "-mllvm",
      "-tsan-instrument-func-entry-exit=0",
      "-fno-exceptions",
      "-fno-asynchronous-unwind-tables",
      "-fno-math-errno",
  };
  std::string_view architecture;
  for (int i = 0; i < count; ++i) {
    const std::string_view option = given[i];
    if (option.starts_with("--offload-arch=")) {
      architecture = option.substr(option.find('=') + 1);
    } else if (option == "-w" || option.starts_with("-std=") ||
               option.starts_with("-ffp-contract=")) {
      options.emplace_back(option);
    } else if (!option.starts_with("-O") && option != "-fuse-cuid=none" &&
               option != "-fno-gpu-flush-denormals-to-zero" &&
               option != "-fhip-fp32-correctly-rounded-divide-sqrt") {
      Fail(HIPRTC_ERROR_INVALID_OPTION, "the option %s is not simulated", given[i]);
    }
  }
  if (std::ranges::none_of(
          kIsas, [&](const char* isa) { return isa + kIsaPrefix.size() == architecture; })) {
    Fail(HIPRTC_ERROR_INVALID_OPTION, "comgr does not list '%s', and the real hiprtc would crash",
         architecture);
  }
  options.push_back(StrFormat("-D__%s__", architecture));
  program.code = simulator::CompileForHost(Translate(program.source, architecture), options);
  if (program.code.library.empty()) throw simulator::Fault{HIPRTC_ERROR_COMPILATION};
}

#if HIP_VERSION_MAJOR >= 7
using Strings = const char* const*;
#else
using Strings = const char**;
#endif

}  // namespace

extern "C" {

const char* hiprtcGetErrorString(hiprtcResult result) {
  switch (result) {
    case HIPRTC_SUCCESS: return "HIPRTC_SUCCESS";
    case HIPRTC_ERROR_INVALID_INPUT: return "HIPRTC_ERROR_INVALID_INPUT";
    case HIPRTC_ERROR_INVALID_PROGRAM: return "HIPRTC_ERROR_INVALID_PROGRAM";
    case HIPRTC_ERROR_INVALID_OPTION: return "HIPRTC_ERROR_INVALID_OPTION";
    case HIPRTC_ERROR_COMPILATION: return "HIPRTC_ERROR_COMPILATION";
    default: return "Invalid HIPRTC error code";
  }
}

hiprtcResult hiprtcCreateProgram(hiprtcProgram* program, const char* source, const char*,
                                 int headers, Strings, Strings) {
  return Entry([&] {
    if (headers != 0) Fail(HIPRTC_ERROR_INVALID_INPUT, "headers are not simulated");
    *program = reinterpret_cast<hiprtcProgram>(new Program{source});
  });
}

hiprtcResult hiprtcDestroyProgram(hiprtcProgram* program) {
  return Entry([&] { delete &Get(*program); });
}

hiprtcResult hiprtcCompileProgram(hiprtcProgram program, int count, Strings options) {
  return Entry([&] { Compile(Get(program), count, options); });
}

// As in ROCm, the log's size leaves out a final zero, and none is written.
hiprtcResult hiprtcGetProgramLogSize(hiprtcProgram program, size_t* size) {
  return Entry([&] { *size = Get(program).code.log.size(); });
}

hiprtcResult hiprtcGetProgramLog(hiprtcProgram program, char* log) {
  return Entry([&] { std::ranges::copy(Get(program).code.log, log); });
}

hiprtcResult hiprtcGetCodeSize(hiprtcProgram program, size_t* size) {
  return Entry([&] { *size = Get(program).code.library.size(); });
}

hiprtcResult hiprtcGetCode(hiprtcProgram program, char* code) {
  return Entry([&] { std::ranges::copy(Get(program).code.library, code); });
}

amd_comgr_status_t amd_comgr_get_isa_count(size_t* count) {
  *count = std::size(kIsas);
  return AMD_COMGR_STATUS_SUCCESS;
}

amd_comgr_status_t amd_comgr_get_isa_name(size_t index, const char** name) {
  if (index >= std::size(kIsas)) return AMD_COMGR_STATUS_ERROR_INVALID_ARGUMENT;
  *name = kIsas[index];
  return AMD_COMGR_STATUS_SUCCESS;
}

}  // extern "C"

}  // namespace crossfuse::hipsim
