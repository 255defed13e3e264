#include "opencl.h"

#define CL_TARGET_OPENCL_VERSION 210
#include <CL/cl.h>
#include <dlfcn.h>
#include <level_zero/ze_api.h>

#include <cstdlib>

#include "crossfuse/simulator/fault.h"
#include "xmx.h"

namespace crossfuse::zesim {
namespace {

using simulator::Fail;

#define XF_OPENCL_FUNCTIONS(X)          \
  X(clGetPlatformIDs)                   \
  X(clGetDeviceIDs)                     \
  X(clCreateContext)                    \
  X(clCreateCommandQueueWithProperties) \
  X(clCreateProgramWithIL)              \
  X(clCreateProgramWithSource)          \
  X(clCompileProgram)                   \
  X(clLinkProgram)                      \
  X(clBuildProgram)                     \
  X(clGetProgramBuildInfo)              \
  X(clReleaseProgram)                   \
  X(clCreateKernel)                     \
  X(clReleaseKernel)                    \
  X(clSetKernelArg)                     \
  X(clSetKernelArgSVMPointer)           \
  X(clEnqueueNDRangeKernel)             \
  X(clFinish)

void Check(cl_int result, const char* action) {
  if (result != CL_SUCCESS) {
    Fail(ZE_RESULT_ERROR_UNKNOWN, "%s failed with OpenCL error %d", action, result);
  }
}

struct Runtime {
  Runtime() {
    constexpr char kVariable[] = "CROSSFUSE_SIMULATE_LEVEL_ZERO_OPENCL";
    const char* const path = std::getenv(kVariable);
    void* const library = path == nullptr ? nullptr : dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) {
      Fail(ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE, "%s must name an OpenCL runtime for the CPU: %s",
           kVariable, path == nullptr ? "it is not set" : dlerror());
    }
#define XF_BIND(name)                                             \
  name = reinterpret_cast<decltype(name)>(dlsym(library, #name)); \
  if (name == nullptr) Fail(ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE, "%s has no " #name, path);
    XF_OPENCL_FUNCTIONS(XF_BIND)
#undef XF_BIND
    cl_platform_id platform = nullptr;
    Check(clGetPlatformIDs(1, &platform, nullptr), "finding the platform");
    Check(clGetDeviceIDs(platform, CL_DEVICE_TYPE_CPU, 1, &device, nullptr), "finding the CPU");
    cl_int result = CL_SUCCESS;
    context = clCreateContext(nullptr, 1, &device, nullptr, nullptr, &result);
    Check(result, "creating a context");
    queue = clCreateCommandQueueWithProperties(context, device, nullptr, &result);
    Check(result, "creating a queue");
  }

#define XF_DECLARE(name) decltype(&::name) name = nullptr;
  XF_OPENCL_FUNCTIONS(XF_DECLARE)
#undef XF_DECLARE
  cl_device_id device = nullptr;
  cl_context context = nullptr;
  cl_command_queue queue = nullptr;
};

const Runtime& GetRuntime() {
  static const Runtime* const runtime = new Runtime;
  return *runtime;
}

// Releases the program if it has failed.
void CheckBuild(cl_int result, cl_program program) {
  if (result == CL_SUCCESS) return;
  const Runtime& cl = GetRuntime();
  size_t size = 0;
  cl.clGetProgramBuildInfo(program, cl.device, CL_PROGRAM_BUILD_LOG, 0, nullptr, &size);
  std::string log(size, '\0');
  cl.clGetProgramBuildInfo(program, cl.device, CL_PROGRAM_BUILD_LOG, size, log.data(), nullptr);
  cl.clReleaseProgram(program);
  Fail(ZE_RESULT_ERROR_MODULE_BUILD_FAILURE, "%s", log);
}

cl_program Compile(cl_program program, const char* options) {
  const Runtime& cl = GetRuntime();
  CheckBuild(
      cl.clCompileProgram(program, 1, &cl.device, options, 0, nullptr, nullptr, nullptr, nullptr),
      program);
  return program;
}

cl_program CompileXmx(uint32_t lanes) {
  const Runtime& cl = GetRuntime();
  const char* source = kXmxSource;
  cl_int result = CL_SUCCESS;
  const cl_program program = cl.clCreateProgramWithSource(cl.context, 1, &source, nullptr, &result);
  Check(result, "reading the matrix functions");
  return Compile(program, absl::StrFormat("-cl-std=CL2.0 -DLANES=%u", lanes).c_str());
}

}  // namespace

HostProgram::HostProgram(std::span<const uint32_t> spirv, const char* options, uint32_t xmx_lanes) {
  const Runtime& cl = GetRuntime();
  cl_int result = CL_SUCCESS;
  program_ = cl.clCreateProgramWithIL(cl.context, spirv.data(), spirv.size_bytes(), &result);
  Check(result, "reading the module");
  if (xmx_lanes == 0) {
    CheckBuild(cl.clBuildProgram(program_, 1, &cl.device, options, nullptr, nullptr), program_);
    return;
  }
  static const cl_program xmx = CompileXmx(xmx_lanes);  // A process has one model of GPU.
  const cl_program parts[] = {Compile(program_, options), xmx};
  program_ = cl.clLinkProgram(cl.context, 1, &cl.device, "", 2, parts, nullptr, nullptr, &result);
  cl.clReleaseProgram(parts[0]);
  CheckBuild(result, program_);
}

HostProgram::~HostProgram() {
  for (const auto& [name, kernel] : kernels_) GetRuntime().clReleaseKernel(kernel);
  GetRuntime().clReleaseProgram(program_);
}

void HostProgram::Run(const std::string& name, std::span<const Argument> arguments,
                      std::array<size_t, 3> groups, std::array<size_t, 3> group_size) {
  const Runtime& cl = GetRuntime();
  if (!kernels_.contains(name)) {
    cl_int result = CL_SUCCESS;
    const cl_kernel created = cl.clCreateKernel(program_, name.c_str(), &result);
    Check(result, "creating a kernel");
    kernels_[name] = created;
  }
  const cl_kernel kernel = kernels_[name];
  for (cl_uint i = 0; i < arguments.size(); ++i) {
    const auto& [kind, size, bits] = arguments[i];
    Check(kind == Parameter::kGlobalPointer
              ? cl.clSetKernelArgSVMPointer(kernel, i, reinterpret_cast<void*>(bits))
              : cl.clSetKernelArg(kernel, i, size, kind == Parameter::kValue ? &bits : nullptr),
          "setting an argument");
  }
  for (int d = 0; d < 3; ++d) groups[d] *= group_size[d];
  Check(cl.clEnqueueNDRangeKernel(cl.queue, kernel, 3, nullptr, groups.data(), group_size.data(), 0,
                                  nullptr, nullptr),
        "starting a kernel");
  Check(cl.clFinish(cl.queue), "running a kernel");
}

}  // namespace crossfuse::zesim
