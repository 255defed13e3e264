#include "jit/linker.h"

#include <dlfcn.h>

#include <cerrno>
#include <cstring>
#include <mutex>

#include "absl/strings/match.h"
#include "crossfuse/device_api/status.h"
#include "llvm/ExecutionEngine/JITLink/JITLinkMemoryManager.h"
#include "llvm/ExecutionEngine/Orc/ExecutionUtils.h"
#include "llvm/ExecutionEngine/Orc/ObjectLinkingLayer.h"
#include "llvm/Support/Process.h"
#include "llvm/TargetParser/Host.h"

namespace crossfuse::cpu {
namespace {

namespace orc = llvm::orc;

// Finds what kernels call among this plugin's own dependencies. A search of the whole process
// could find another SLEEF, such as PyTorch's.
std::unique_ptr<orc::DefinitionGenerator> PluginSymbols() {
  static const char kInThisPlugin = 0;
  Dl_info info = {};
  dladdr(&kInThisPlugin, &info);
  return std::make_unique<orc::DynamicLibrarySearchGenerator>(
      llvm::sys::DynamicLibrary(dlopen(info.dli_fname, RTLD_NOW | RTLD_NOLOAD)),
      /*GlobalPrefix=*/0);
}

struct Session {
  Session()
      : memory(llvm::sys::Process::getPageSizeEstimate()),
        session(std::make_unique<orc::UnsupportedExecutorProcessControl>(
            nullptr, nullptr, llvm::sys::getProcessTriple())),
        linker(session, memory),
        runtime(session.createBareJITDylib("runtime")) {
    runtime.addGenerator(PluginSymbols());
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

class JitLibrary final : public Library {
 public:
  explicit JitLibrary(orc::JITDylib& library) : library_(library) {}

  ~JitLibrary() override {
    const std::lock_guard lock(jit_.mutex);
    llvm::consumeError(jit_.session.removeJITDylib(library_));
  }

  absl::StatusOr<void*> Find(const std::string& symbol) const override {
    const std::lock_guard lock(jit_.mutex);
    auto found = jit_.session.lookup({&library_}, symbol);
    if (!found) return jit_.Failure(found.takeError());
    return found->getAddress().toPtr<void*>();
  }

 private:
  Session& jit_ = TheSession();
  orc::JITDylib& library_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Library>> Link(absl::string_view object) {
  Session& jit = TheSession();
  std::unique_ptr<Library> owner;  // Outlives the lock, which its destructor takes.
  const std::lock_guard lock(jit.mutex);
  orc::JITDylib& library = jit.session.createBareJITDylib(absl::StrCat("k", jit.libraries++));
  owner = std::make_unique<JitLibrary>(library);
  library.addToLinkOrder(jit.runtime);
  if (llvm::Error error = jit.linker.add(
          library, llvm::MemoryBuffer::getMemBufferCopy({object.data(), object.size()}))) {
    return jit.Failure(std::move(error));
  }
  return owner;
}

}  // namespace crossfuse::cpu
