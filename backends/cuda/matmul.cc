// A row-major c = a b is, to the column-major library, c' = b' a'. So the operands change places.
#include "matmul.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "crossfuse/device_api/status.h"

namespace crossfuse::cuda {
namespace {

using Handle = CublasLt::Handle;
using Owned = std::unique_ptr<void, CublasLt::Result (*)(Handle)>;

// What NVIDIA advises for Hopper and later. An algorithm takes only what it needs.
constexpr uint64_t kMaxWorkspaceBytes = 32 << 20;

absl::StatusOr<CublasLt::DataType> TypeOf(const xf_matrix& matrix) {
  switch (static_cast<DType>(matrix.dtype)) {
    case DType::kF16: return CublasLt::kF16;
    case DType::kBF16: return CublasLt::kBF16;
    case DType::kF32: return CublasLt::kF32;
    case DType::kF64: return CublasLt::kF64;
    default: return absl::UnimplementedError("cuBLASLt is used only for floats");
  }
}

bool IsRowMajor(const xf_matrix& matrix, int64_t columns) {
  return matrix.column_stride == 1 && matrix.row_stride >= columns;
}

// What the address of every matrix of the batch, and of each of its rows or columns, is aligned to.
uint32_t AlignmentOf(const xf_matrix& matrix) {
  const int64_t steps = matrix.batch_stride | std::max(matrix.row_stride, matrix.column_stride);
  const int64_t bits = matrix.alignment | steps * ByteSize(static_cast<DType>(matrix.dtype));
  return static_cast<uint32_t>(bits & -bits);
}

class Matmul final : public plugin::Executable {
 public:
  Matmul(PrimaryContext& context, const CublasLt& blas, Handle library)
      : context_(context), blas_(blas), library_(library) {}

  absl::Status Describe(const xf_matmul_args& args) {
    is_double_ = args.a.dtype == static_cast<int32_t>(DType::kF64);
    const bool is_float = args.a.dtype == static_cast<int32_t>(DType::kF32);
    XF_ASSIGN_OR_RETURN(operation_, Create(blas_.create_operation, blas_.destroy_operation,
                                           is_double_              ? CublasLt::kComputeF64
                                           : is_float && args.fast ? CublasLt::kComputeTF32
                                                                   : CublasLt::kComputeF32,
                                           is_double_ ? CublasLt::kF64 : CublasLt::kF32));
    XF_RETURN_IF_ERROR(Set(blas_.set_operation, operation_, CublasLt::kTransposeA,
                           int32_t{!IsRowMajor(args.b, args.n)}));
    XF_RETURN_IF_ERROR(Set(blas_.set_operation, operation_, CublasLt::kTransposeB,
                           int32_t{!IsRowMajor(args.a, args.k)}));
    XF_ASSIGN_OR_RETURN(a_, Layout(args.a, args.batch, args.m, args.k));
    XF_ASSIGN_OR_RETURN(b_, Layout(args.b, args.batch, args.k, args.n));
    XF_ASSIGN_OR_RETURN(c_, Layout(args.c, args.batch, args.m, args.n));
    return absl::OkStatus();
  }

  absl::Status ChooseAlgorithm(const xf_matmul_args& args) {
    XF_ASSIGN_OR_RETURN(const Owned wish,
                        Create(blas_.create_preference, blas_.destroy_preference));
    XF_RETURN_IF_ERROR(
        Set(blas_.set_preference, wish, CublasLt::kMaxWorkspace, kMaxWorkspaceBytes));
    for (const auto& [attribute, value] :
         {std::pair(CublasLt::kReductionSchemes, CublasLt::kReduceInComputeType),
          std::pair(CublasLt::kAlignmentA, AlignmentOf(args.b)),
          std::pair(CublasLt::kAlignmentB, AlignmentOf(args.a)),
          std::pair(CublasLt::kAlignmentC, AlignmentOf(args.c)),
          std::pair(CublasLt::kAlignmentD, AlignmentOf(args.c))}) {
      XF_RETURN_IF_ERROR(Set(blas_.set_preference, wish, attribute, value));
    }
    int count = 0;
    const CublasLt::Result result =
        blas_.choose(library_, operation_.get(), b_.get(), a_.get(), c_.get(), c_.get(), wish.get(),
                     1, &chosen_, &count);
    if (result == CublasLt::kSuccess && count > 0 && chosen_.state == CublasLt::kSuccess) {
      return absl::OkStatus();
    }
    return absl::UnimplementedError("cuBLASLt has no algorithm for this matmul");
  }

  absl::StatusOr<plugin::Prepared> Prepare(absl::Span<const int64_t>) const override {
    const auto bytes = static_cast<int64_t>(chosen_.workspace_size);
    return plugin::Prepared{.workspace_size =
                                bytes > 0 ? bytes + CublasLt::kWorkspaceAlignment : 0};
  }

  absl::Status Launch(const xf_launch_args& args) const override {
    // The library may load its kernel only now.
    const RelaxedContext scope(context_);
    XF_RETURN_IF_ERROR(scope.status());
    static constexpr float kFloats[] = {0, 1};
    static constexpr double kDoubles[] = {0, 1};
    const auto number = [&](int i) -> const void* {
      return is_double_ ? static_cast<const void*>(&kDoubles[i]) : &kFloats[i];
    };
    const auto at = [&](int i) { return reinterpret_cast<void*>(Address(args.buffers[i])); };
    constexpr CUdeviceptr kMask = CublasLt::kWorkspaceAlignment - 1;
    const CUdeviceptr workspace =
        chosen_.workspace_size > 0 ? (Address(args.workspace) + kMask) & ~kMask : 0;
    return blas_.Check(blas_.matmul(library_, operation_.get(), number(1), at(1), b_.get(), at(0),
                                    a_.get(), number(0), at(2), c_.get(), at(2), c_.get(),
                                    &chosen_.algorithm, reinterpret_cast<void*>(workspace),
                                    chosen_.workspace_size, static_cast<CUstream>(args.stream)),
                       "launching a matmul");
  }

 private:
  template <typename Make, typename... Args>
  absl::StatusOr<Owned> Create(Make make, Owned::deleter_type destroy, Args... args) const {
    Handle made = nullptr;
    XF_RETURN_IF_ERROR(blas_.Check(make(&made, args...), "describing a matmul"));
    return Owned(made, destroy);
  }

  template <typename Setter, typename Attribute, typename T>
  absl::Status Set(Setter set, const Owned& object, Attribute attribute, T value) const {
    return blas_.Check(set(object.get(), attribute, &value, sizeof(value)), "describing a matmul");
  }

  absl::StatusOr<Owned> Layout(const xf_matrix& matrix, int64_t batch, int64_t rows,
                               int64_t columns) const {
    XF_ASSIGN_OR_RETURN(const CublasLt::DataType type, TypeOf(matrix));
    const bool row_major = IsRowMajor(matrix, columns);
    XF_ASSIGN_OR_RETURN(Owned layout, Create(blas_.create_layout, blas_.destroy_layout, type,
                                             row_major ? columns : rows, row_major ? rows : columns,
                                             row_major ? matrix.row_stride : matrix.column_stride));
    XF_RETURN_IF_ERROR(
        Set(blas_.set_layout, layout, CublasLt::kBatchCount, static_cast<int32_t>(batch)));
    XF_RETURN_IF_ERROR(Set(blas_.set_layout, layout, CublasLt::kBatchStride, matrix.batch_stride));
    return layout;
  }

  PrimaryContext& context_;
  const CublasLt& blas_;
  const Handle library_;
  bool is_double_ = false;
  Owned operation_{nullptr, nullptr}, a_{nullptr, nullptr}, b_{nullptr, nullptr},
      c_{nullptr, nullptr};
  CublasLt::Heuristic chosen_ = {};
};

}  // namespace

MatmulLibrary::~MatmulLibrary() {
  if (handle_ == nullptr) return;
  const RelaxedContext scope(context_);
  blas_->destroy(handle_);
}

// The handle belongs to the context that is current.
absl::Status MatmulLibrary::Start(int architecture) {
  const std::lock_guard lock(mutex_);
  if (handle_ != nullptr) return absl::OkStatus();
  XF_ASSIGN_OR_RETURN(blas_, CublasLt::Get(architecture));
  Handle handle = nullptr;
  const absl::Status status = blas_->Check(blas_->create(&handle), "starting the library");
  if (!status.ok()) return absl::UnimplementedError(status.message());
  handle_ = handle;
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<plugin::Executable>> MatmulLibrary::Load(const xf_matmul_args& args,
                                                                        int architecture) {
  if (args.batch > std::numeric_limits<int32_t>::max()) {
    return absl::UnimplementedError("the batch is too large for cuBLASLt");
  }
  const RelaxedContext scope(context_);
  XF_RETURN_IF_ERROR(scope.status());
  XF_RETURN_IF_ERROR(Start(architecture));
  auto matmul = std::make_unique<Matmul>(context_, *blas_, handle_);
  XF_RETURN_IF_ERROR(matmul->Describe(args));
  XF_RETURN_IF_ERROR(matmul->ChooseAlgorithm(args));
  return matmul;
}

}  // namespace crossfuse::cuda
