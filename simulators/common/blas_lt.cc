// A stand-in for cuBLASLt or hipBLASLt. Each of the two simulators compiles it with its own
// blas/vendor.h. It has the calls for a plain batched matmul, and holds its caller to the rules
// that the vendor documents.
//
// It waits for the stream, and reaches memory through the driver, which checks every access.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <map>
#include <optional>
#include <vector>

#include "blas/vendor.h"
#include "crossfuse/simulator/half.h"

namespace crossfuse::simulator::blas {
namespace {

// The numbers that the two share.
using Status = int;
constexpr Status kSuccess = 0;
enum Type : int { kF32 = 0, kF64 = 1, kF16 = 2, kBF16 = 14 };
constexpr int kMaxWorkspace = 1;
constexpr uint64_t kWorkspaceBytes = 1024;

Status Refuse(Status status, const char* reason) {
  std::fprintf(stderr, "simulated %s: %s\n", kName, reason);
  return status;
}

// Each attribute has one size, and a value until it is set.
struct Attributes {
  struct Entry {
    size_t size;
    int64_t value;
  };
  std::map<int, Entry> entries;

  int64_t operator[](int attribute) const { return entries.at(attribute).value; }
  Status Set(int attribute, const void* value, size_t size) {
    const auto entry = entries.find(attribute);
    if (entry == entries.end()) return Refuse(kNotSupported, "this attribute is not simulated");
    if (size != entry->second.size) return Refuse(kInvalidValue, "an attribute has the wrong size");
    entry->second.value = 0;
    std::memcpy(&entry->second.value, value, size);
    return kSuccess;
  }
};

struct Library {
  uintptr_t device;
  std::optional<void*> stream;  // The first that it was used on.
};

struct Operation {
  int compute;
  Attributes attributes = {{{kTransposeA, {4, kPlain}}, {kTransposeB, {4, kPlain}}}};

  bool Transposes(int attribute) const { return attributes[attribute] == kTransposed; }
};

// Column-major.
struct Layout {
  Type type;
  int64_t rows, columns, leading;
  Attributes attributes = {{{kBatchCount, {4, 1}}, {kBatchStride, {8, 0}}}};

  int width() const { return type == kF64 ? 8 : type == kF32 ? 4 : 2; }
  uintptr_t Column(const void* base, int64_t batch, int64_t column) const {
    return reinterpret_cast<uintptr_t>(base) +
           (batch * attributes[kBatchStride] + column * leading) * width();
  }
};

// An algorithm relies on the alignments that it was chosen for.
struct Algorithm {
  uint16_t alignments[4];
  uint64_t workspace_size;
  char unused[kAlgorithmBytes - 16];
};
static_assert(sizeof(Algorithm) == kAlgorithmBytes);

struct Heuristic {
  Algorithm algorithm;
  size_t workspace_size;
  Status state;
  float waves;
  int reserved[4];
};

template <typename T>
T At(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(value));
  return value;
}

double Widen(Type type, const char* bytes) {
  if (type == kF64) return At<double>(bytes);
  if (type == kF32) return At<float>(bytes);
  return type == kF16 ? Half::Widen(At<uint16_t>(bytes)) : Bfloat::Widen(At<uint16_t>(bytes));
}

void Narrow(Type type, double value, char* bytes) {
  const auto single = static_cast<float>(value);
  const uint16_t half = type == kF16 ? Half::Nearest(single) : Bfloat::Nearest(single);
  if (type == kF64) return void(std::memcpy(bytes, &value, 8));
  return void(type == kF32 ? std::memcpy(bytes, &single, 4) : std::memcpy(bytes, &half, 2));
}

// One matrix of a batch, dense and column-major, transposed if asked.
bool Fetch(const void* base, const Layout& layout, int64_t batch, bool transpose, bool tf32,
           void* stream, std::vector<double>& matrix) {
  matrix.resize(layout.rows * layout.columns);
  std::vector<char> bytes(layout.rows * layout.width());
  for (int64_t j = 0; j < layout.columns; ++j) {
    if (!Download(bytes.data(), layout.Column(base, batch, j), bytes.size(), stream)) return false;
    for (int64_t i = 0; i < layout.rows; ++i) {
      double value = Widen(layout.type, &bytes[i * layout.width()]);
      if (tf32) value = std::bit_cast<double>(std::bit_cast<uint64_t>(value) >> 42 << 42);
      matrix[transpose ? i * layout.columns + j : j * layout.rows + i] = value;
    }
  }
  return true;
}

Status CheckShapes(const Operation& operation, const Layout& a, const Layout& b, const Layout& c,
                   const Layout& d) {
  for (const int attribute : {kTransposeA, kTransposeB}) {
    if (operation.attributes[attribute] != kPlain && !operation.Transposes(attribute)) {
      return Refuse(kInvalidValue, "an operand is neither plain nor transposed");
    }
  }
  const auto shape = [&](const Layout& x, int transpose) {
    return operation.Transposes(transpose) ? std::pair(x.columns, x.rows)
                                           : std::pair(x.rows, x.columns);
  };
  const auto [m, k] = shape(a, kTransposeA);
  if (shape(b, kTransposeB) != std::pair(k, d.columns) || d.rows != m || c.rows != d.rows ||
      c.columns != d.columns) {
    return Refuse(kInvalidValue, "the matrices' sizes do not agree");
  }
  for (const Layout* x : {&a, &b, &c}) {
    if (x->attributes[kBatchCount] != d.attributes[kBatchCount]) {
      return Refuse(kInvalidValue, "the batch counts differ");
    }
  }
  if (a.type != b.type || c.type != d.type || (d.type != a.type && d.type != kF32) ||
      (operation.compute == kComputeF64) != (a.type == kF64) ||
      (operation.compute == kComputeTF32 && a.type != kF32)) {
    return Refuse(kNotSupported, "no kernel has these types");
  }
  return kSuccess;
}

template <typename T>
Status Destroy(T* object) {
  delete object;
  return kSuccess;
}

}  // namespace

extern "C" {

int XF_BLAS(Create)(void** library) {
  if (CurrentDevice() == 0) return Refuse(kNotInitialized, "no device is current");
  *library = new Library{CurrentDevice()};
  return kSuccess;
}

int XF_BLAS(MatmulDescCreate)(void** operation, int compute, int scale) {
  if (compute != kComputeF32 && compute != kComputeF64 && compute != kComputeTF32) {
    return Refuse(kNotSupported, "this compute type is not simulated");
  }
  if (scale != (compute == kComputeF64 ? kF64 : kF32)) {
    return Refuse(kInvalidValue, "the scale type does not suit the compute type");
  }
  *operation = new Operation{compute};
  return kSuccess;
}

int XF_BLAS(MatrixLayoutCreate)(void** layout, int type, int64_t rows, int64_t columns,
                                int64_t leading) {
  if (leading < rows) return Refuse(kInvalidValue, "a leading dimension is less than the rows");
  *layout = new Layout{static_cast<Type>(type), rows, columns, leading};
  return kSuccess;
}

int XF_BLAS(MatmulPreferenceCreate)(void** preference) {
  auto* made = new Attributes{{{kMaxWorkspace, {8, 0}}}};
  if (kTakesAlignments) {
    made->entries[kReductionSchemes] = {4, 7};
    for (int i = 0; i < 4; ++i) made->entries[kFirstAlignment + i] = {4, 256};
  }
  *preference = made;
  return kSuccess;
}

int XF_BLAS(MatmulDescSetAttribute)(void* operation, int attribute, const void* value,
                                    size_t size) {
  return static_cast<Operation*>(operation)->attributes.Set(attribute, value, size);
}
int XF_BLAS(MatrixLayoutSetAttribute)(void* layout, int attribute, const void* value, size_t size) {
  return static_cast<Layout*>(layout)->attributes.Set(attribute, value, size);
}
int XF_BLAS(MatmulPreferenceSetAttribute)(void* preference, int attribute, const void* value,
                                          size_t size) {
  return static_cast<Attributes*>(preference)->Set(attribute, value, size);
}

int XF_BLAS(Destroy)(void* library) { return Destroy(static_cast<Library*>(library)); }
int XF_BLAS(MatmulDescDestroy)(void* operation) {
  return Destroy(static_cast<Operation*>(operation));
}
int XF_BLAS(MatrixLayoutDestroy)(void* layout) { return Destroy(static_cast<Layout*>(layout)); }
int XF_BLAS(MatmulPreferenceDestroy)(void* preference) {
  return Destroy(static_cast<Attributes*>(preference));
}

int XF_BLAS(MatmulAlgoGetHeuristic)(void*, void* operation, void* a, void* b, void* c, void* d,
                                    void* preference, int wanted, void* results, int* count) {
  if (wanted < 1) return Refuse(kInvalidValue, "no algorithm is asked for");
  const auto layout = [](void* x) -> const Layout& { return *static_cast<Layout*>(x); };
  if (const Status status = CheckShapes(*static_cast<Operation*>(operation), layout(a), layout(b),
                                        layout(c), layout(d))) {
    return status;
  }
  const Attributes& asked = *static_cast<Attributes*>(preference);
  Heuristic& found = *static_cast<Heuristic*>(results) = {};
  for (int i = 0; i < 4; ++i) {
    found.algorithm.alignments[i] = kTakesAlignments ? asked[kFirstAlignment + i] : 1;
  }
  found.workspace_size = std::min<uint64_t>(asked[kMaxWorkspace], kWorkspaceBytes);
  found.algorithm.workspace_size = found.workspace_size;
  *count = 1;
  return kSuccess;
}

int XF_BLAS(Matmul)(void* library, void* description, const void* alpha, const void* a,
                    void* a_layout, const void* b, void* b_layout, const void* beta, const void* c,
                    void* c_layout, void* d, void* d_layout, const void* chosen, void* workspace,
                    size_t workspace_size, void* stream) {
  const Operation& operation = *static_cast<Operation*>(description);
  const Algorithm& algorithm = *static_cast<const Algorithm*>(chosen);
  const Layout* layouts[] = {static_cast<Layout*>(a_layout), static_cast<Layout*>(b_layout),
                             static_cast<Layout*>(c_layout), static_cast<Layout*>(d_layout)};
  const Layout& out = *layouts[3];
  const Type scale = operation.compute == kComputeF64 ? kF64 : kF32;
  Library& handle = *static_cast<Library*>(library);
  if (CurrentDevice() != handle.device) {
    return Refuse(kExecutionFailed, "the handle's device is not current");
  }
  if (kOneStreamPerHandle && handle.stream.emplace(handle.stream.value_or(stream)) != stream) {
    return Refuse(kExecutionFailed, "two streams share a handle");
  }
  if (const Status status = CheckShapes(operation, *layouts[0], *layouts[1], *layouts[2], out)) {
    return status;
  }
  if (Widen(scale, static_cast<const char*>(alpha)) != 1 ||
      Widen(scale, static_cast<const char*>(beta)) != 0) {
    return Refuse(kNotSupported, "only alpha = 1 and beta = 0 are simulated");
  }
  const void* const bases[] = {a, b, c, d};
  for (int i = 0; i < 4; ++i) {
    if (reinterpret_cast<uintptr_t>(bases[i]) % algorithm.alignments[i] != 0) {
      return Refuse(kNotSupported, "a matrix is less aligned than its algorithm was told");
    }
  }
  const auto scratch = reinterpret_cast<uintptr_t>(workspace);
  if (workspace_size < algorithm.workspace_size || scratch % 256 != 0) {
    return Refuse(kInvalidValue, "the workspace is too small, or not aligned to 256 bytes");
  }
  const std::vector<char> poison(workspace_size, -1);
  if (!poison.empty() && !Upload(scratch, poison.data(), poison.size(), stream)) {
    return kExecutionFailed;
  }

  const bool tf32 = operation.compute == kComputeTF32;
  std::vector<double> left, right;
  std::vector<char> column(out.rows * out.width());
  for (int64_t batch = 0; batch < out.attributes[kBatchCount]; ++batch) {
    if (!Fetch(a, *layouts[0], batch, operation.Transposes(kTransposeA), tf32, stream, left) ||
        !Fetch(b, *layouts[1], batch, operation.Transposes(kTransposeB), tf32, stream, right)) {
      return kExecutionFailed;
    }
    const int64_t k = std::ssize(left) / out.rows;
    for (int64_t j = 0; j < out.columns; ++j) {
      for (int64_t i = 0; i < out.rows; ++i) {
        double sum = 0;
        for (int64_t p = 0; p < k; ++p) {
          sum = std::fma(left[p * out.rows + i], right[j * k + p], sum);
          if (scale == kF32) sum = static_cast<float>(sum);
        }
        Narrow(out.type, sum, &column[i * out.width()]);
      }
      if (!Upload(out.Column(d, batch, j), column.data(), column.size(), stream)) {
        return kExecutionFailed;
      }
    }
  }
  return kSuccess;
}

}  // extern "C"

}  // namespace crossfuse::simulator::blas
