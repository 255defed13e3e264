#include "device.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <mutex>
#include <utility>

#include "crossfuse/codegen/simt/plugin.h"
#include "crossfuse/device_api/analysis.h"
#include "target.h"

namespace crossfuse::opencl {
namespace {

using absl::StrCat;

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cl_int (*)(Handle)>;

// Calls a function whose last parameter receives its result, and owns what it makes.
template <typename Handle, typename Create, typename... Args>
absl::StatusOr<Owned<Handle>> Make(absl::string_view action, cl_int (*release)(Handle),
                                   Create create, Args... args) {
  cl_int result = CL_SUCCESS;
  Handle made = create(args..., &result);
  XF_RETURN_IF_ERROR(Check(result, action));
  return Owned<Handle>(made, release);
}

// What a device makes at its first use, so that listing devices takes no memory on them. It shares
// its context with no framework, so all work goes on one queue.
struct Session {
  // To hold while calling the driver.
  std::unique_lock<std::mutex> Turn() {
    return one_caller ? std::unique_lock(mutex) : std::unique_lock<std::mutex>();
  }

  Owned<cl_context> context;
  Owned<cl_command_queue> queue;
  Owned<cl_mem> faults;
  bool one_caller = false;
  std::mutex mutex;
  std::atomic<bool> may_have_faulted = false;  // Reading the words costs a copy.
};

class Executable final : public simt::Executable {
 public:
  Executable(const Driver& cl, Session& session, plugin::LaunchGeometry geometry,
             absl::string_view variant, std::vector<Owned<cl_kernel>> handles, bool svm,
             bool can_fault)
      : simt::Executable(std::move(geometry), variant),
        cl_(cl),
        session_(session),
        handles_(std::move(handles)),
        svm_(svm),
        can_fault_(can_fault) {}

  absl::Status Launch(const xf_launch_args& args) const override {
    const Values values = Arguments(args, reinterpret_cast<uint64_t>(session_.faults.get()));
    cl_int result = CL_SUCCESS;
    const std::lock_guard lock(mutex_);
    const auto turn = session_.Turn();
    size_t next = 0;
    for (; next < handles_.size() && result == CL_SUCCESS; ++next) {
      if (const Grid& grid = Grids(args)[next]; grid.blocks != 0)
        result = Start(next, grid, values);
    }
    if (can_fault_) session_.may_have_faulted = true;
    return result == CL_SUCCESS ? absl::OkStatus() : Error(result, Launching(next - 1));
  }

 private:
  cl_int Start(size_t kernel, const Grid& grid, const Values& values) const {
    using enum plugin::Parameter::Kind;
    cl_kernel handle = handles_[kernel].get();
    cl_int result = CL_SUCCESS;
    for (cl_uint i = 0; result == CL_SUCCESS && i < values.size(); ++i) {
      const plugin::Parameter& p = parameters()[i];
      result = svm_ && (p.kind == kBuffer || p.kind == kWorkspace)
                   ? cl_.clSetKernelArgSVMPointer(handle, i, reinterpret_cast<void*>(values[i]))
                   : cl_.clSetKernelArg(handle, i, p.bytes, &values[i]);
    }
    if (result == CL_SUCCESS && kernels()[kernel].dynamic_shared_bytes != 0) {
      result = cl_.clSetKernelArg(handle, values.size(), std::max(grid.dynamic_shared_bytes, 16u),
                                  nullptr);
    }
    if (result != CL_SUCCESS) return result;
    const size_t group = kernels()[kernel].threads, all = group * grid.blocks;
    return cl_.clEnqueueNDRangeKernel(session_.queue.get(), handle, 1, nullptr, &all, &group, 0,
                                      nullptr, nullptr);
  }

  const Driver& cl_;
  Session& session_;
  std::vector<Owned<cl_kernel>> handles_;  // The driver keeps one alive while it is queued.
  bool svm_, can_fault_;
  mutable std::mutex mutex_;  // A kernel holds its arguments.
};

class OpenClDevice final : public plugin::Device {
 public:
  OpenClDevice(const Driver& cl, cl_device_id id, const Target& target)
      : cl_(cl), id_(id), target_(target) {}

  ~OpenClDevice() override {
    if (session_ != nullptr) cl_.clFinish(session_->queue.get());
  }

  absl::StatusOr<std::string> Query(absl::string_view key) override {
    if (key == XF_QUERY_NAME) {
      return StrCat(cl_.TextInfo(id_, CL_DEVICE_NAME), " (",
                    cl_.PlatformInfo(id_, CL_PLATFORM_NAME), ")");
    }
    if (key == XF_QUERY_TARGET) return target_.ToString();
    if (key == XF_QUERY_HOST_MEMORY) return "0";
    if (key == XF_QUERY_HANDLES) return target_.svm ? "0" : "1";
    // Leaves as much room again as a pointer takes to sizes and divisors.
    if (key == XF_QUERY_MAX_ARGUMENTS) {
      return StrCat(target_.parameter_bytes / (target_.svm ? 16 : 24));
    }
    if (key == XF_QUERY_CACHE_BYTES) {
      return StrCat(cl_.Info<cl_ulong>(id_, CL_DEVICE_GLOBAL_MEM_CACHE_SIZE));
    }
    return absl::NotFoundError(StrCat("the OpenCL plugin knows no key \"", key, "\""));
  }

  absl::StatusOr<void*> Alloc(int64_t size) override {
    XF_ASSIGN_OR_RETURN(Session* const session, GetSession());
    const auto turn = session->Turn();
    const size_t bytes = simt::AllocationBytes(size);
    const std::string action = StrCat("allocating ", size, " bytes");
    if (const auto most = cl_.Info<cl_ulong>(id_, CL_DEVICE_MAX_MEM_ALLOC_SIZE); bytes > most) {
      return absl::ResourceExhaustedError(StrCat(action, " failed, since the limit is ", most));
    }
    cl_int result = CL_MEM_OBJECT_ALLOCATION_FAILURE;
    cl_context context = session->context.get();
    void* base = target_.svm
                     ? cl_.clSVMAlloc(context, CL_MEM_READ_WRITE, bytes, 64)
                     : cl_.clCreateBuffer(context, CL_MEM_READ_WRITE, bytes, nullptr, &result);
    if (base == nullptr) return Error(result, action);
    return base;
  }

  void Free(void* base) override {
    const auto turn = session_->Turn();
    if (target_.svm) return cl_.clSVMFree(session_->context.get(), base);
    cl_.clReleaseMemObject(static_cast<cl_mem>(base));
  }

  absl::Status Copy(xf_copy_kind kind, xf_pointer to, xf_pointer from, int64_t size,
                    xf_stream) override {
    if (kind < XF_COPY_TO_DEVICE || kind > XF_COPY_ON_DEVICE) {
      return Invalid(kind, " is not a kind of copy");
    }
    if (size == 0) return absl::OkStatus();
    XF_ASSIGN_OR_RETURN(Session* const session, GetSession());
    const auto turn = session->Turn();
    const auto address = [](xf_pointer p) { return static_cast<char*>(p.base) + p.offset; };
    const auto buffer = [](xf_pointer p) { return static_cast<cl_mem>(p.base); };
    const auto enqueue = [&](auto function, auto... args) {
      return Check(function(session->queue.get(), args..., 0, nullptr, nullptr), "copying");
    };
    if (target_.svm) {
      return enqueue(cl_.clEnqueueSVMMemcpy, CL_FALSE, address(to), address(from), size);
    }
    if (kind == XF_COPY_TO_DEVICE) {
      return enqueue(cl_.clEnqueueWriteBuffer, buffer(to), CL_FALSE, to.offset, size,
                     address(from));
    }
    if (kind == XF_COPY_TO_HOST) {
      return enqueue(cl_.clEnqueueReadBuffer, buffer(from), CL_FALSE, from.offset, size,
                     address(to));
    }
    return enqueue(cl_.clEnqueueCopyBuffer, buffer(from), buffer(to), from.offset, to.offset, size);
  }

  // This is where the driver compiles the source.
  absl::StatusOr<std::unique_ptr<plugin::Executable>> Load(Kernel kernel, absl::string_view variant,
                                                           absl::string_view artifact) override {
    XF_ASSIGN_OR_RETURN(plugin::Artifact read, plugin::ReadArtifact(artifact, kernel));
    XF_ASSIGN_OR_RETURN(Session* const session, GetSession());
    const auto turn = session->Turn();
    std::vector<Owned<cl_kernel>> handles;
    if (!read.geometry.kernels.empty()) {
      XF_ASSIGN_OR_RETURN(const auto program, Build(*session, read.binary, kernel.numerics));
      for (const plugin::DeviceKernel& own : read.geometry.kernels) {
        XF_ASSIGN_OR_RETURN(auto handle, Make("finding " + own.name, cl_.clReleaseKernel,
                                              cl_.clCreateKernel, program.get(), own.name.c_str()));
        XF_RETURN_IF_ERROR(CheckGroups(handle.get(), own.threads));
        handles.push_back(std::move(handle));
      }
    }
    const bool can_fault = std::ranges::any_of(kernel.sections, CountChecks);
    return std::make_unique<Executable>(cl_, *session, std::move(read.geometry), variant,
                                        std::move(handles), target_.svm, can_fault);
  }

  absl::Status Synchronize(xf_stream) override {
    if (const std::lock_guard lock(mutex_); session_ == nullptr) return absl::OkStatus();
    const auto turn = session_->Turn();
    cl_command_queue queue = session_->queue.get();
    const bool look = session_->may_have_faulted.exchange(false);
    XF_RETURN_IF_ERROR(Check(cl_.clFinish(queue), "waiting for the device"));
    if (!look) return absl::OkStatus();
    uint32_t words[simt::kFaultWords] = {};
    const auto move = [&](auto function) {
      return Check(function(queue, session_->faults.get(), CL_TRUE, 0, sizeof(words), words, 0,
                            nullptr, nullptr),
                   "looking for faults");
    };
    XF_RETURN_IF_ERROR(move(cl_.clEnqueueReadBuffer));
    absl::Status fault = simt::TakeFault(words);
    if (!fault.ok()) XF_RETURN_IF_ERROR(move(cl_.clEnqueueWriteBuffer));
    return fault;
  }

 private:
  absl::StatusOr<Session*> GetSession() {
    const std::lock_guard lock(mutex_);
    if (session_ != nullptr) return session_.get();
    const cl_context_properties platform[] = {
        CL_CONTEXT_PLATFORM, cl_.Info<cl_context_properties>(id_, CL_DEVICE_PLATFORM), 0};
    XF_ASSIGN_OR_RETURN(
        auto context, Make("making a context", cl_.clReleaseContext, cl_.clCreateContext, platform,
                           1, &id_, nullptr, nullptr));
    XF_ASSIGN_OR_RETURN(auto queue, Make("making a queue", cl_.clReleaseCommandQueue,
                                         cl_.clCreateCommandQueue, context.get(), id_, 0));
    uint32_t words[simt::kFaultWords] = {};
    XF_ASSIGN_OR_RETURN(
        auto faults, Make("allocating the fault words", cl_.clReleaseMemObject, cl_.clCreateBuffer,
                          context.get(), CL_MEM_COPY_HOST_PTR, sizeof(words), &words));
    session_.reset(
        new Session{std::move(context), std::move(queue), std::move(faults), target_.one_caller});
    return session_.get();
  }

  absl::StatusOr<Owned<cl_program>> Build(const Session& session, const std::string& source,
                                          const Numerics& numerics) const {
    const char* text = source.c_str();
    XF_ASSIGN_OR_RETURN(
        auto program, Make("reading a kernel", cl_.clReleaseProgram, cl_.clCreateProgramWithSource,
                           session.context.get(), 1, &text, nullptr));
    // Khronos's sub-groups are not declared in OpenCL C 1.2.
    const bool is_3 = cl_.TextInfo(id_, CL_DEVICE_VERSION) >= "OpenCL 3";
    const std::string options =
        StrCat("-w -cl-std=CL",
               !target_.khr_shuffles ? "1.2"
               : is_3                ? "3.0"
                                     : "2.0",
               numerics.fast              ? " -DXF_CONTRACT"
               : target_.rounded_division ? " -cl-fp32-correctly-rounded-divide-sqrt"
                                          : "",
               target_.unoptimized ? " -cl-opt-disable" : "");
    const cl_int result =
        cl_.clBuildProgram(program.get(), 1, &id_, options.c_str(), nullptr, nullptr);
    if (result == CL_SUCCESS) return program;
    const absl::Status error = Error(result, "building a kernel");
    const std::string log =
        Text(std::bind_front(cl_.clGetProgramBuildInfo, program.get(), id_, CL_PROGRAM_BUILD_LOG));
    return absl::Status(error.code(), StrCat(error.message(), "\n", log));
  }

  // What only the compiler knows: whether the registers suffice, and how wide the sub-groups are.
  absl::Status CheckGroups(cl_kernel kernel, size_t threads) const {
    size_t most = 0, width = 0;
    XF_RETURN_IF_ERROR(Check(cl_.clGetKernelWorkGroupInfo(kernel, id_, CL_KERNEL_WORK_GROUP_SIZE,
                                                          sizeof(most), &most, nullptr),
                             "reading a kernel's limits"));
    if (threads > most) {
      return absl::UnimplementedError(StrCat("the kernel needs ", threads,
                                             " threads in a group, and its driver allows ", most));
    }
    if (!target_.khr_shuffles) return absl::OkStatus();
    XF_RETURN_IF_ERROR(Check(
        cl_.clGetKernelSubGroupInfo(kernel, id_, CL_KERNEL_MAX_SUB_GROUP_SIZE_FOR_NDRANGE,
                                    sizeof(threads), &threads, sizeof(width), &width, nullptr),
        "reading a kernel's size of sub-group"));
    if (width != 0 && width % target_.properties.subgroup_width == 0) return absl::OkStatus();
    return absl::InternalError(StrCat("the driver chose sub-groups of ", width,
                                      " threads; set CROSSFUSE_OPENCL_FEATURES=-khr_shuffles"));
  }

  const Driver& cl_;
  cl_device_id id_;
  const Target target_;
  std::mutex mutex_;
  std::unique_ptr<Session> session_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<plugin::Device>> OpenDevice(const Driver& cl, int index) {
  if (index < 0 || index >= cl.devices.size()) return Invalid("there is no OpenCL device ", index);
  XF_ASSIGN_OR_RETURN(const Target target, Target::Of(cl, cl.devices[index]));
  return std::make_unique<OpenClDevice>(cl, cl.devices[index], target);
}

}  // namespace crossfuse::opencl
