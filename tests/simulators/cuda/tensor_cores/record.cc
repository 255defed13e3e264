// Records what a GPU's tensor cores make of the trials, for the simulator to be held to. It needs
// only a driver and NVRTC.
//
//     record_tensor_cores kernels.cu write sm_90.txt     on a GPU
//     record_tensor_cores kernels.cu check sm_90.txt     on the simulator

#include <fstream>
#include <iostream>
#include <set>
#include <sstream>

#include "compiler.h"
#include "context.h"
#include "trials.h"

namespace crossfuse::cudasim::tensor_cores {
namespace {

// A comment that names the device, and then a line for each trial.
absl::StatusOr<std::vector<std::string>> Record(const std::string& source) {
  XF_ASSIGN_OR_RETURN(const cuda::Driver* driver, cuda::Driver::Get());
  const auto call = [&](auto function, auto... arguments) {
    return driver->Check(function(arguments...), "a call of the driver");
  };
  CUdevice device = 0;
  char name[256] = {};
  int major = 0, minor = 0;
  XF_RETURN_IF_ERROR(call(driver->device_get, &device, 0));
  XF_RETURN_IF_ERROR(call(driver->device_name, name, int{sizeof(name)} - 1, device));
  for (const auto& [value, attribute] :
       {std::pair(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
        std::pair(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)}) {
    XF_RETURN_IF_ERROR(call(driver->device_attribute, value, attribute, device));
  }
  const int architecture = 10 * major + minor;
  XF_ASSIGN_OR_RETURN(const cuda::Compiler* compiler, cuda::Compiler::For(architecture));
  XF_ASSIGN_OR_RETURN(const cuda::Cubin cubin,
                      compiler->Compile("#define KERNEL extern \"C\" __global__ void\n" + source,
                                        architecture, {}));

  cuda::PrimaryContext context(*driver, device);
  const cuda::ScopedContext scope(context);
  XF_RETURN_IF_ERROR(scope.status());
  std::vector<uint32_t> outputs(size_t{kWarps} * 32 * kOutputs);
  const size_t in_bytes = size_t{kWarps} * 32 * kInputs * 4, out_bytes = outputs.size() * 4;
  CUmodule module = nullptr;
  CUdeviceptr in = 0, out = 0;
  XF_RETURN_IF_ERROR(call(driver->load_module, &module, cubin.bytes.data()));
  XF_RETURN_IF_ERROR(call(driver->alloc, &in, in_bytes));
  XF_RETURN_IF_ERROR(call(driver->alloc, &out, out_bytes));
  std::vector<std::string> lines = {absl::StrCat("# Version 1: ", name, ", sm_", architecture)};
  for (const Trial& trial : Trials()) {
    CUfunction kernel = nullptr;
    void* arguments[] = {&in, &out};
    XF_RETURN_IF_ERROR(call(driver->get_function, &kernel, module, trial.kernel.c_str()));
    XF_RETURN_IF_ERROR(call(driver->copy_to_device, in, trial.inputs.data(), in_bytes, nullptr));
    XF_RETURN_IF_ERROR(
        call(driver->launch, kernel, kWarps, 1, 1, 32, 1, 1, 0, nullptr, arguments, nullptr));
    XF_RETURN_IF_ERROR(call(driver->copy_to_host, outputs.data(), out, out_bytes, nullptr));
    XF_RETURN_IF_ERROR(call(driver->synchronize_stream, nullptr));
    lines.push_back(Summary(trial, outputs));
  }
  return lines;
}

absl::Status Run(const std::string& kernels, const std::string& verb, const std::string& path) {
  std::ostringstream source;
  if (!(source << std::ifstream(kernels).rdbuf())) return Invalid("cannot read ", kernels);
  XF_ASSIGN_OR_RETURN(const std::vector<std::string> lines, Record(source.str()));
  std::cout << lines[0] << ": " << lines.size() - 1 << " trials\n";
  if (verb == "write") {
    std::ofstream file(path);
    for (const std::string& line : lines) file << line << '\n';
    return file.flush() ? absl::OkStatus() : Invalid("cannot write ", path);
  }
  std::ifstream file(path);
  if (!file) return Invalid("cannot read ", path);
  std::set<std::string> recorded;
  for (std::string line; std::getline(file, line);) recorded.insert(line);
  int differences = 0;
  for (size_t i = 1; i < lines.size(); ++i) {
    if (recorded.contains(lines[i])) continue;
    std::cout << "not as recorded: " << lines[i].substr(0, 120) << '\n';
    ++differences;
  }
  return differences == 0 ? absl::OkStatus() : Invalid(differences, " trials differ from ", path);
}

}  // namespace
}  // namespace crossfuse::cudasim::tensor_cores

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() != 3 || (words[1] != "write" && words[1] != "check")) {
    std::cerr << "usage: record_tensor_cores KERNELS.cu write|check RECORDING.txt\n";
    return 2;
  }
  const absl::Status status = crossfuse::cudasim::tensor_cores::Run(words[0], words[1], words[2]);
  if (!status.ok()) std::cerr << "record_tensor_cores: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
