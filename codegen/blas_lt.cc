// A row-major c = a b is, to the column-major library, c' = b' a'. So the operands change places.
#include "crossfuse/codegen/blas_lt.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "crossfuse/device_api/status.h"

namespace crossfuse {
namespace {

using Handle = BlasLt::Handle;
using Owned = std::unique_ptr<void, BlasLt::Result (*)(Handle)>;

// The numbers that both libraries share.
constexpr BlasLt::Result kSuccess = 0;
constexpr int kF32 = 0, kF64 = 1, kF16 = 2, kBF16 = 14;
constexpr int kMaxWorkspace = 1;
// Partial sums stay in the compute type, and are added in a fixed order.
constexpr uint32_t kReduceInComputeType = 2;
constexpr int64_t kWorkspaceAlignment = 256;

// What follows the algorithm in the heuristic's result.
struct Advice {
  size_t workspace_size;
  BlasLt::Result state;
  float waves;
  int reserved[4];
};

// What NVIDIA advises for Hopper and later. An algorithm takes only what it needs.
constexpr uint64_t kMaxWorkspaceBytes = 32 << 20;

absl::StatusOr<int> TypeOf(const xf_matrix& matrix) {
  switch (static_cast<DType>(matrix.dtype)) {
    case DType::kF16: return kF16;
    case DType::kBF16: return kBF16;
    case DType::kF32: return kF32;
    case DType::kF64: return kF64;
    default: return absl::UnimplementedError("the library is used only for floats");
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

uintptr_t Address(xf_pointer pointer) {
  return reinterpret_cast<uintptr_t>(pointer.base) + pointer.offset;
}

}  // namespace

class MatmulLibrary::Matmul final : public plugin::Executable {
 public:
  explicit Matmul(MatmulLibrary& library)
      : library_(library), blas_(*library.blas_), vendor_(blas_.vendor) {}

  absl::Status Describe(const xf_matmul_args& args) {
    is_double_ = args.a.dtype == static_cast<int32_t>(DType::kF64);
    const bool is_float = args.a.dtype == static_cast<int32_t>(DType::kF32);
    XF_ASSIGN_OR_RETURN(operation_, Create(blas_.create_operation, blas_.destroy_operation,
                                           is_double_              ? vendor_.compute_f64
                                           : is_float && args.fast ? vendor_.compute_tf32
                                                                   : vendor_.compute_f32,
                                           is_double_ ? kF64 : kF32));
    for (const auto& [attribute, is_plain] :
         {std::pair(vendor_.transpose_a, IsRowMajor(args.b, args.n)),
          std::pair(vendor_.transpose_b, IsRowMajor(args.a, args.k))}) {
      XF_RETURN_IF_ERROR(Set(blas_.set_operation, operation_, attribute,
                             is_plain ? vendor_.plain : vendor_.transposed));
    }
    XF_ASSIGN_OR_RETURN(a_, Layout(args.a, args.batch, args.m, args.k));
    XF_ASSIGN_OR_RETURN(b_, Layout(args.b, args.batch, args.k, args.n));
    XF_ASSIGN_OR_RETURN(c_, Layout(args.c, args.batch, args.m, args.n));
    return absl::OkStatus();
  }

  absl::Status ChooseAlgorithm(const xf_matmul_args& args) {
    XF_ASSIGN_OR_RETURN(const Owned wish,
                        Create(blas_.create_preference, blas_.destroy_preference));
    XF_RETURN_IF_ERROR(Set(blas_.set_preference, wish, kMaxWorkspace, kMaxWorkspaceBytes));
    if (const std::optional<int> schemes = vendor_.reduction_schemes) {
      XF_RETURN_IF_ERROR(Set(blas_.set_preference, wish, *schemes, kReduceInComputeType));
    }
    if (std::optional<int> attribute = vendor_.first_alignment) {
      for (const xf_matrix* matrix : {&args.b, &args.a, &args.c, &args.c}) {
        XF_RETURN_IF_ERROR(Set(blas_.set_preference, wish, (*attribute)++, AlignmentOf(*matrix)));
      }
    }
    int count = 0;
    const BlasLt::Result result =
        blas_.choose(library_.first_, operation_.get(), b_.get(), a_.get(), c_.get(), c_.get(),
                     wish.get(), 1, chosen_, &count);
    std::memcpy(&advice_, chosen_ + vendor_.algorithm_bytes, sizeof(advice_));
    if (result == kSuccess && count > 0 && advice_.state == kSuccess) return absl::OkStatus();
    return absl::UnimplementedError(
        absl::StrCat(vendor_.name, " has no algorithm for this matmul"));
  }

  absl::StatusOr<plugin::Prepared> Prepare(absl::Span<const int64_t>) const override {
    const auto bytes = static_cast<int64_t>(advice_.workspace_size);
    return plugin::Prepared{.workspace_size = bytes > 0 ? bytes + kWorkspaceAlignment : 0};
  }

  absl::Status Launch(const xf_launch_args& args) const override {
    static constexpr float kFloats[] = {0, 1};
    static constexpr double kDoubles[] = {0, 1};
    const auto number = [&](int i) -> const void* {
      return is_double_ ? static_cast<const void*>(&kDoubles[i]) : &kFloats[i];
    };
    const auto at = [&](int i) { return reinterpret_cast<void*>(Address(args.buffers[i])); };
    constexpr uintptr_t kMask = kWorkspaceAlignment - 1;
    const uintptr_t workspace =
        advice_.workspace_size > 0 ? (Address(args.workspace) + kMask) & ~kMask : 0;
    // The library may load its kernel only now.
    return library_.enter_([&]() -> absl::Status {
      XF_ASSIGN_OR_RETURN(Handle handle, library_.HandleFor(args.stream));
      return blas_.Check(
          blas_.matmul(handle, operation_.get(), number(1), at(1), b_.get(), at(0), a_.get(),
                       number(0), at(2), c_.get(), at(2), c_.get(), chosen_,
                       reinterpret_cast<void*>(workspace), advice_.workspace_size, args.stream),
          "launching a matmul");
    });
  }

 private:
  template <typename Make, typename... Args>
  absl::StatusOr<Owned> Create(Make make, Owned::deleter_type destroy, Args... args) const {
    Handle made = nullptr;
    XF_RETURN_IF_ERROR(blas_.Check(make(&made, args...), "describing a matmul"));
    return Owned(made, destroy);
  }

  template <typename Setter, typename T>
  absl::Status Set(Setter set, const Owned& object, int attribute, T value) const {
    return blas_.Check(set(object.get(), attribute, &value, sizeof(value)), "describing a matmul");
  }

  absl::StatusOr<Owned> Layout(const xf_matrix& matrix, int64_t batch, int64_t rows,
                               int64_t columns) const {
    XF_ASSIGN_OR_RETURN(const int type, TypeOf(matrix));
    const bool row_major = IsRowMajor(matrix, columns);
    XF_ASSIGN_OR_RETURN(Owned layout, Create(blas_.create_layout, blas_.destroy_layout, type,
                                             row_major ? columns : rows, row_major ? rows : columns,
                                             row_major ? matrix.row_stride : matrix.column_stride));
    XF_RETURN_IF_ERROR(
        Set(blas_.set_layout, layout, vendor_.batch_count, static_cast<int32_t>(batch)));
    XF_RETURN_IF_ERROR(Set(blas_.set_layout, layout, vendor_.batch_stride, matrix.batch_stride));
    return layout;
  }

  MatmulLibrary& library_;
  const BlasLt& blas_;
  const BlasLt::Vendor& vendor_;
  bool is_double_ = false;
  Owned operation_{nullptr, nullptr}, a_{nullptr, nullptr}, b_{nullptr, nullptr},
      c_{nullptr, nullptr};
  alignas(8) char chosen_[64 + sizeof(Advice)] = {};  // An algorithm, and then the advice.
  Advice advice_ = {};
};

absl::StatusOr<const BlasLt*> BlasLt::Bind(VendorLibrary library, const Vendor& vendor) {
  auto blas = std::make_unique<BlasLt>(BlasLt{vendor});
  const auto name = [&](const char* rest) { return absl::StrCat(vendor.prefix, rest); };
  const auto bind = [&](auto& function, const char* rest) {
    library.Bind(function, name(rest).c_str());
  };
  library.TryBind(blas->describe, name("GetStatusString").c_str());
  bind(blas->create, "Create");
  bind(blas->destroy, "Destroy");
  bind(blas->create_operation, "MatmulDescCreate");
  bind(blas->set_operation, "MatmulDescSetAttribute");
  bind(blas->destroy_operation, "MatmulDescDestroy");
  bind(blas->create_layout, "MatrixLayoutCreate");
  bind(blas->set_layout, "MatrixLayoutSetAttribute");
  bind(blas->destroy_layout, "MatrixLayoutDestroy");
  bind(blas->create_preference, "MatmulPreferenceCreate");
  bind(blas->set_preference, "MatmulPreferenceSetAttribute");
  bind(blas->destroy_preference, "MatmulPreferenceDestroy");
  bind(blas->choose, "MatmulAlgoGetHeuristic");
  bind(blas->matmul, "Matmul");
  XF_RETURN_IF_ERROR(library.status());
  return blas.release();
}

absl::Status BlasLt::Check(Result result, absl::string_view action) const {
  if (result == kSuccess) return absl::OkStatus();
  const absl::StatusCode code = result == vendor.not_supported ? absl::StatusCode::kUnimplemented
                                : result == vendor.allocation_failed
                                    ? absl::StatusCode::kResourceExhausted
                                    : absl::StatusCode::kInternal;
  std::string message = absl::StrCat(action, " failed with ", vendor.name, " status ", result);
  if (describe != nullptr) absl::StrAppend(&message, ": ", describe(result));
  return absl::Status(code, message);
}

MatmulLibrary::~MatmulLibrary() {
  if (first_ == nullptr) return;
  enter_([&] {
    blas_->destroy(first_);
    for (const auto& [stream, handle] : by_stream_) {
      if (handle != first_) blas_->destroy(handle);
    }
    return absl::OkStatus();
  }).IgnoreError();
}

// A handle belongs to the device that is current.
absl::Status MatmulLibrary::Start(const BlasLt& blas) {
  const std::lock_guard lock(mutex_);
  if (first_ != nullptr) return absl::OkStatus();
  Handle handle = nullptr;
  const absl::Status status = blas.Check(blas.create(&handle), "starting the library");
  if (!status.ok()) return absl::UnimplementedError(status.message());
  blas_ = &blas;
  first_ = handle;
  return absl::OkStatus();
}

// A stream is not known before its first launch, so only then can it get a handle of its own.
absl::StatusOr<Handle> MatmulLibrary::HandleFor(xf_stream stream) {
  if (!blas_->vendor.one_stream_per_handle) return first_;
  const std::lock_guard lock(mutex_);
  if (const auto known = by_stream_.find(stream); known != by_stream_.end()) return known->second;
  Handle handle = first_;
  if (!by_stream_.empty()) {
    XF_RETURN_IF_ERROR(blas_->Check(blas_->create(&handle), "starting the library on a stream"));
  }
  return by_stream_[stream] = handle;
}

absl::StatusOr<std::unique_ptr<plugin::Executable>> MatmulLibrary::Load(
    const BlasLt& blas, const xf_matmul_args& args) {
  if (std::max({args.batch, args.m, args.n, args.k}) > std::numeric_limits<int32_t>::max()) {
    return absl::UnimplementedError(absl::StrCat("a size is too large for ", blas.vendor.name));
  }
  std::unique_ptr<Matmul> matmul;
  XF_RETURN_IF_ERROR(enter_([&] {
    XF_RETURN_IF_ERROR(Start(blas));
    matmul = std::make_unique<Matmul>(*this);
    XF_RETURN_IF_ERROR(matmul->Describe(args));
    return matmul->ChooseAlgorithm(args);
  }));
  return matmul;
}

}  // namespace crossfuse
