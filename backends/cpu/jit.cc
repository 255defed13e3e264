#include "jit.h"

#include <dlfcn.h>

#include <cerrno>
#include <cstring>
#include <mutex>

#include "absl/strings/match.h"
#include "crossfuse/device_api/status.h"
#include "llvm/ExecutionEngine/JITLink/JITLinkMemoryManager.h"
#include "llvm/ExecutionEngine/Orc/Core.h"
#include "llvm/ExecutionEngine/Orc/ObjectLinkingLayer.h"
#include "llvm/Support/Process.h"
#include "llvm/TargetParser/Host.h"

namespace crossfuse::cpu {
namespace {

namespace orc = llvm::orc;

// Finds what kernels call among this plugin's own dependencies. A search of the whole process
// could find another SLEEF, such as PyTorch's.
class PluginSymbols final : public orc::DefinitionGenerator {
 public:
  PluginSymbols() {
    static const char kInThisPlugin = 0;
    Dl_info info;
    if (dladdr(&kInThisPlugin, &info) != 0)
      plugin_ = dlopen(info.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  }

  llvm::Error tryToGenerate(orc::LookupState&, orc::LookupKind, orc::JITDylib& library,
                            orc::JITDylibLookupFlags, const orc::SymbolLookupSet& names) override {
    orc::SymbolMap found;
    for (const auto& [name, flags] : names) {
      if (void* address = dlsym(plugin_, (*name).str().c_str())) {
        found[name] = {orc::ExecutorAddr::fromPtr(address), llvm::JITSymbolFlags::Exported};
      }
    }
    if (found.empty()) return llvm::Error::success();
    return library.define(orc::absoluteSymbols(std::move(found)));
  }

 private:
  void* plugin_ = RTLD_DEFAULT;
};

struct Session {
  Session()
      : memory(llvm::sys::Process::getPageSizeEstimate()),
        session(std::make_unique<orc::UnsupportedExecutorProcessControl>(
            nullptr, nullptr, llvm::sys::getProcessTriple())),
        linker(session, memory),
        runtime(session.createBareJITDylib("runtime")) {
    runtime.addGenerator(std::make_unique<PluginSymbols>());
    session.setErrorReporter([this](llvm::Error error) { detail = toString(std::move(error)); });
  }

  absl::Status Failure(llvm::Error error) {
    const std::string message = absl::StrCat("cannot link a kernel: ", toString(std::move(error)),
                                             " ", std::exchange(detail, ""));
    return absl::StrContains(message, std::strerror(ENOMEM)) ? absl::ResourceExhaustedError(message)
                                                             : absl::InternalError(message);
  }

  std::mutex mutex;  // Linking is brief, and with one link at a time `detail` is its own.
  std::string detail;
  int64_t libraries = 0;
  llvm::jitlink::InProcessMemoryManager memory;
  orc::ExecutionSession session;
  orc::ObjectLinkingLayer linker;
  orc::JITDylib& runtime;
};

Session& TheSession() {
  static auto* session = new Session;
  return *session;
}

}  // namespace

absl::StatusOr<std::unique_ptr<LinkedCode>> LinkedCode::Link(absl::string_view object) {
  Session& jit = TheSession();
  std::unique_ptr<LinkedCode> code;  // Outlives the lock, which its destructor takes.
  const std::lock_guard lock(jit.mutex);
  orc::JITDylib& library = jit.session.createBareJITDylib(absl::StrCat("k", jit.libraries++));
  code.reset(new LinkedCode(library));
  library.addToLinkOrder(jit.runtime);
  if (llvm::Error error = jit.linker.add(
          library, llvm::MemoryBuffer::getMemBufferCopy({object.data(), object.size()}))) {
    return jit.Failure(std::move(error));
  }
  return code;
}

LinkedCode::~LinkedCode() {
  Session& jit = TheSession();
  const std::lock_guard lock(jit.mutex);
  llvm::consumeError(jit.session.removeJITDylib(library_));
}

absl::StatusOr<void*> LinkedCode::Find(const std::string& name) const {
  Session& jit = TheSession();
  const std::lock_guard lock(jit.mutex);
  auto symbol = jit.session.lookup({&library_}, name);
  if (!symbol) return jit.Failure(symbol.takeError());
  return symbol->getAddress().toPtr<void*>();
}

}  // namespace crossfuse::cpu
