// The entry points of aclrtc.
#include <algorithm>
#include <cstring>
#include <mutex>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "ascend/acl.h"
#include "crossfuse/simulator/fault.h"
#include "crossfuse/simulator/host_code.h"

namespace crossfuse::ascendsim {
namespace {

using namespace ascend::acl;

constexpr Error kCompilationFailed = 176003;

#define XF_SHARE(...) #__VA_ARGS__
constexpr char kHeader[] =
#include "interface.inc"
#include "kernel_operator.inc"
    ;
#undef XF_SHARE

struct Program {
  std::string source;
  simulator::HostCode code;
};

Program& ProgramOf(Handle handle) { return *static_cast<Program*>(handle); }

// aclrtc opens the real compiler on first use, with no lock, and nothing promises that the compiler
// can run on several threads.
template <typename Body>
Error Exclusively(Body body, const char* function = __builtin_FUNCTION()) {
  static std::mutex busy;
  if (const std::unique_lock lock(busy, std::try_to_lock); lock) return body();
  simulator::Print("Ascend", function, {kInvalidParameter, "another thread is in aclrtc"});
  return kInvalidParameter;
}

// The vendor's compiler has no scalar conversion between a float and bool or an unsigned type.
// Gives its complaint about the first in some LLVM IR, or "".
std::string CheckConversions(std::string_view ir) {
  const size_t at = std::min(ir.find(" = uitofp "), ir.find(" = fptoui "));
  if (at == ir.npos) return "";
  const std::string_view function = ir.substr(ir.find('@', ir.rfind("\ndefine ", at)) + 1);
  return "cast between floating and unsigned integer variable is not allowed, in " +
         std::string(function.substr(0, function.find('(')));
}

simulator::HostCode Compile(std::string source, int count, const char** options) {
  constexpr std::string_view kInclude = "#include \"kernel_operator.h\"";
  const size_t at = source.find(kInclude);
  if (count != 1 || std::strcmp(options[0], "--npu-arch=dav-2201") != 0 || at == source.npos) {
    return {.log = "the model needs --npu-arch=dav-2201 alone, and kernel_operator.h"};
  }
  // The last option puts the IR in the log, which saves a second run of the compiler.
  simulator::HostCode code = simulator::CompileForHost(
      source.replace(at, kInclude.size(), std::string(kHeader) + "#line 1"),
      {"-std=c++17", "-O0", "-nostdinc", "-ffp-contract=off", "-fvisibility=hidden",
       "-fno-exceptions", "-fasynchronous-unwind-tables", "-w", "-mllvm",
       "-print-before=always-inline"});
  if (code.library.empty()) return code;
  code.log = CheckConversions(code.log);
  if (!code.log.empty()) code.library.clear();
  return code;
}

}  // namespace

extern "C" {

Error aclrtcCreateProg(Handle* program, const char* source, const char*, int headers, const char**,
                       const char**) {
  if (headers != 0) return kInvalidParameter;
  return Exclusively([&] {
    *program = new Program{source};
    return 0;
  });
}

Error aclrtcCompileProg(Handle handle, int count, const char** options) {
  return Exclusively([&] {
    Program& program = ProgramOf(handle);
    program.code = Compile(program.source, count, options);
    return program.code.library.empty() ? kCompilationFailed : 0;
  });
}

Error aclrtcGetBinDataSize(Handle program, size_t* size) {
  *size = ProgramOf(program).code.library.size();
  return 0;
}
Error aclrtcGetBinData(Handle program, char* bytes) {
  ProgramOf(program).code.library.copy(bytes, std::string::npos);
  return 0;
}
Error aclrtcGetCompileLogSize(Handle program, size_t* size) {
  *size = ProgramOf(program).code.log.size() + 1;
  return 0;
}
Error aclrtcGetCompileLog(Handle program, char* log) {
  std::strcpy(log, ProgramOf(program).code.log.c_str());
  return 0;
}
Error aclrtcDestroyProg(Handle* program) {
  delete &ProgramOf(std::exchange(*program, nullptr));
  return 0;
}

}  // extern "C"

#define XF_CHECK(name, Result, ...) \
  static_assert(std::is_same_v<decltype(name), Result(__VA_ARGS__)>);
XF_ACLRTC_FUNCTIONS(XF_CHECK)
#undef XF_CHECK

}  // namespace crossfuse::ascendsim
