#include "compiler.h"

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>

#include "crossfuse/device_api/status.h"
#include "emit/microkernel.h"
#include "emit/phases.h"
#include "llvm/Analysis/TargetTransformInfo.h"
#include "llvm/Config/llvm-config.h"
#include "llvm/IR/Constants.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/IR/Verifier.h"
#include "llvm/MC/MCSubtargetInfo.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Pass.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/ErrorHandling.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/Transforms/Scalar.h"
#include "llvm/Transforms/Utils.h"
#include "runtime/launch_table.h"
#include "schedule/tiling.h"

namespace crossfuse::cpu {
namespace {

const char* BaselineCpu(const Target& target) {
  return target.isa == Target::Isa::kNeon ? "generic" : "x86-64";
}

// Either architecture compiles for both, if the build's LLVM has them.
void RegisterBackEnds() {
#define XF_REGISTER(name)             \
  LLVMInitialize##name##TargetInfo(); \
  LLVMInitialize##name##Target();     \
  LLVMInitialize##name##TargetMC();   \
  LLVMInitialize##name##AsmPrinter()
#if LLVM_HAS_X86_TARGET
  XF_REGISTER(X86);
#endif
#if LLVM_HAS_AARCH64_TARGET
  XF_REGISTER(AArch64);
#endif
#undef XF_REGISTER
}

// A machine is costly to set up and not thread-safe, so each thread keeps its last one.
absl::StatusOr<llvm::TargetMachine*> MachineFor(const Target& target) {
  static std::once_flag once;
  std::call_once(once, [] {
    // LLVM would abort. A program that has said what to do without memory gets its way first.
    llvm::install_bad_alloc_error_handler([](void*, const char* reason, bool) {
      if (const std::new_handler handler = std::get_new_handler()) handler();
      std::fprintf(stderr, "crossfuse: LLVM is out of memory: %s\n", reason);
      std::abort();
    });
    RegisterBackEnds();
    // A step's registers arrive interleaved op by op, which hides latency. To save registers the
    // scheduler would undo that. The option is this plugin's own, since LLVM is linked statically.
    if (llvm::cl::Option* option = llvm::cl::getRegisteredOptions().lookup("enable-misched")) {
      option->addOccurrence(0, option->ArgStr, "false");
    }
  });
  thread_local std::unique_ptr<llvm::TargetMachine> machine;
  const std::string triple = target.architecture + "-unknown-linux-gnu";
  if (!machine || machine->getTargetTriple().str() != triple ||
      machine->getTargetFeatureString() != target.features) {
    std::string error;
    const llvm::Target* backend = llvm::TargetRegistry::lookupTarget(triple, error);
    if (!backend) {
      return absl::UnimplementedError(
          absl::StrCat("this build of the plugin cannot compile for ", target.architecture));
    }
    llvm::TargetOptions options;
    options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
    machine.reset(backend->createTargetMachine(triple, BaselineCpu(target), target.features,
                                               options, llvm::Reloc::PIC_, llvm::CodeModel::Small,
                                               llvm::CodeGenOptLevel::Default));
  }
  return machine.get();
}

}  // namespace

absl::StatusOr<plugin::Compiled> CompileKernel(const Target& target, const Kernel& kernel,
                                               absl::string_view variant, bool want_source) {
  XF_ASSIGN_OR_RETURN(ScheduledKernel scheduled, ApplyVariant(target, kernel, variant));
  XF_ASSIGN_OR_RETURN(llvm::TargetMachine * machine, MachineFor(target));
  llvm::LLVMContext context;
  context.setDiscardValueNames(true);
  llvm::Module module("kernel", context);
  module.setTargetTriple(machine->getTargetTriple().str());
  module.setDataLayout(machine->createDataLayout());
  std::vector<LoopNest> nests;
  for (int i = 0; const auto& [own, schedule] : scheduled.routines) {
    EmitPhases(module, target, nests.emplace_back(MakeLoopNest(own, own.sections[0], schedule)),
               i++);
  }
  Ir ir(module, target);
  for (int i = 0; const Microkernel& microkernel : scheduled.microkernels) {
    EmitMicrokernel(ir, microkernel, MicrokernelName(i++));
  }
  const bool tunes = machine->getMCSubtargetInfo()->isCPUStringValid(target.cpu);
  for (llvm::Function& function : module) {
    if (function.isDeclaration()) continue;
    function.setDoesNotThrow();
    function.addFnAttr("tune-cpu", tunes ? target.cpu : "generic");
    function.addFnAttr("prefer-vector-width", absl::StrCat(32 * target.width()));
    // Otherwise vectors spill to a stack that is aligned to 16 bytes. In some processes a slot then
    // straddles two pages, and the whole kernel is several times slower.
    function.addFnAttr(llvm::Attribute::getWithStackAlignment(
        module.getContext(), llvm::Align(sizeof(float) * target.width())));
  }
  std::string problem;
  if (llvm::raw_string_ostream stream(problem); llvm::verifyModule(module, &stream)) {
    return absl::InternalError(absl::StrCat("the generated code is malformed: ", problem));
  }

  // The code arrives vectorized and hoisted, so it only needs cleaning up.
  llvm::legacy::PassManager cleanup;
  cleanup.add(llvm::createTargetTransformInfoWrapperPass(machine->getTargetIRAnalysis()));
  cleanup.add(llvm::createPromoteMemoryToRegisterPass());
  cleanup.add(llvm::createEarlyCSEPass());
  cleanup.add(llvm::createDeadCodeEliminationPass());
  cleanup.add(llvm::createCFGSimplificationPass());
  cleanup.add(llvm::createLICMPass());
  cleanup.run(module);

  plugin::Compiled compiled;
  if (want_source)
    llvm::raw_string_ostream(compiled.source) << "; " << std::string(variant) << "\n" << module;
  llvm::Constant* table = llvm::ConstantDataArray::getString(
      context,
      MakeLaunchTable({target}, kernel, std::move(scheduled.table), nests, scheduled.calls),
      /*AddNull=*/false);
  (new llvm::GlobalVariable(module, table->getType(), /*isConstant=*/true,
                            llvm::GlobalValue::ExternalLinkage, table, kLaunchTableSymbol))
      ->setAlignment(llvm::Align(8));
  llvm::SmallVector<char, 0> object;
  llvm::raw_svector_ostream stream(object);
  llvm::legacy::PassManager generate;
  generate.add(llvm::createTargetTransformInfoWrapperPass(machine->getTargetIRAnalysis()));
  if (machine->addPassesToEmitFile(generate, stream, nullptr, llvm::CodeGenFileType::ObjectFile)) {
    return absl::InternalError("LLVM cannot write objects for this target");
  }
  generate.run(module);
  compiled.artifact.assign(object.data(), object.size());
  compiled.report = {{"vector_bits", 32 * target.width()}, {"object_bytes", object.size()}};
  return compiled;
}

absl::StatusOr<std::string> CompilerVersion() { return "LLVM " LLVM_VERSION_STRING; }

std::string HostCpuForTuning() { return llvm::sys::getHostCPUName().str(); }

}  // namespace crossfuse::cpu
