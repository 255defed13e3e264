// Reductions, scans and sorts, one row at a time.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "crossfuse/device_api/status.h"
#include "reference/kernels.h"

namespace crossfuse::reference {
namespace {

struct Row {
  const Tensor& x;
  int bytes;
  int64_t start, length;

  uint64_t operator[](int64_t i) const { return LoadBits(x.data(), bytes, start + i); }
};

Dims MoveToEnd(int rank, const Dims& dims) {
  Dims order = OtherDims(rank, dims);
  order.insert(order.end(), dims.begin(), dims.end());
  return order;
}

int64_t PositionOfExtreme(const Row& row, bool largest) {
  const DType dtype = row.x.dtype;
  int64_t best = 0;
  for (int64_t i = 0; i < row.length; ++i) {
    if (IsFloat(dtype) && std::isnan(ToDouble(dtype, row[i]))) return i;
    const Operands pair = largest ? Operands{row[best], row[i]} : Operands{row[i], row[best]};
    if (Apply(Op::kLt, dtype, DType::kBool, pair) == 1) best = i;
  }
  return best;
}

uint64_t Moment(const Row& row, Reduction reduction) {
  const DType dtype = row.x.dtype;
  long double sum = 0, squares = 0;
  for (int64_t i = 0; i < row.length; ++i) sum += ToDouble(dtype, row[i]);
  const long double mean = sum / row.length;
  if (reduction == Reduction::kMean) return FromDouble(dtype, static_cast<double>(mean));
  for (int64_t i = 0; i < row.length; ++i) {
    const long double deviation = ToDouble(dtype, row[i]) - mean;
    squares += deviation * deviation;
  }
  return FromDouble(dtype, static_cast<double>(squares));
}

uint64_t ReduceRow(const Row& row, Reduction reduction) {
  if (reduction == Reduction::kArgMin || reduction == Reduction::kArgMax) {
    return PositionOfExtreme(row, reduction == Reduction::kArgMax);
  }
  if (reduction == Reduction::kMean || reduction == Reduction::kM2) return Moment(row, reduction);
  Accumulator total(reduction, row.x.dtype);
  for (int64_t i = 0; i < row.length; ++i) total.Add(row[i]);
  return total.Result();
}

}  // namespace

Accumulator::Accumulator(Reduction reduction, DType dtype)
    : reduction_(reduction),
      dtype_(dtype),
      is_float_(IsFloat(dtype)),
      bits_(reduction == Reduction::kProd ? 1 : 0),
      wide_(bits_) {}

void Accumulator::Add(uint64_t bits) {
  if (reduction_ == Reduction::kMin || reduction_ == Reduction::kMax) {
    const Op op = reduction_ == Reduction::kMin ? Op::kMin : Op::kMax;
    bits_ = empty_ ? bits : *Apply(op, dtype_, dtype_, {bits_, bits});
  } else if (!is_float_) {
    bits_ = reduction_ == Reduction::kSum ? bits_ + bits : bits_ * bits;
  } else {
    const double x = ToDouble(dtype_, bits);
    wide_ = reduction_ == Reduction::kSum ? wide_ + x : wide_ * x;
  }
  empty_ = false;
}

uint64_t Accumulator::Result() const {
  if (reduction_ == Reduction::kMin || reduction_ == Reduction::kMax) return bits_;
  return is_float_ ? FromDouble(dtype_, static_cast<double>(wide_))
                   : FromInt(dtype_, static_cast<int64_t>(bits_));
}

absl::Status Reduce(Reduction reduction, const Tensor& x, const Dims& dims, const Tensor& out) {
  XF_ASSIGN_OR_RETURN(const Tensor rows, RowMajor(Permuted(x, MoveToEnd(x.rank(), dims))));
  const int bytes = ByteSize(x.dtype), out_bytes = ByteSize(out.dtype);
  int64_t length = 1;
  for (const int dim : dims) length *= x.sizes[dim];
  for (int64_t i = 0, count = out.numel(); i < count; ++i) {
    StoreBits(out.data(), out_bytes, i, ReduceRow({rows, bytes, i * length, length}, reduction));
  }
  return absl::OkStatus();
}

absl::Status ArgSort(const Tensor& x, int dim, bool descending, int64_t first, const Tensor& out) {
  const Dims order = MoveToEnd(x.rank(), {dim});
  XF_ASSIGN_OR_RETURN(const Tensor rows, RowMajor(Permuted(x, order)));
  XF_ASSIGN_OR_RETURN(const Tensor ranked, Tensor::Empty(DType::kI64, Permuted(out, order).sizes));
  const int64_t length = x.sizes[dim], count = out.sizes[dim];
  const auto is_nan = [&](uint64_t a) {
    return IsFloat(x.dtype) && std::isnan(ToDouble(x.dtype, a));
  };
  const auto less = [&](uint64_t a, uint64_t b) {
    return is_nan(b) ? !is_nan(a) : Apply(Op::kLt, x.dtype, DType::kBool, {a, b}) == 1;
  };
  for (int64_t i = 0, end = out.numel(); i * count < end; ++i) {
    const Row row{rows, ByteSize(x.dtype), i * length, length};
    std::vector<int64_t> positions(length);
    std::iota(positions.begin(), positions.end(), 0);
    std::ranges::stable_sort(positions, [&](int64_t a, int64_t b) {
      return descending ? less(row[b], row[a]) : less(row[a], row[b]);
    });
    for (int64_t j = 0; j < count; ++j) {
      StoreBits(ranked.data(), 8, i * count + j, positions[first + j]);
    }
  }
  Copy(ranked, Permuted(out, order));
  return absl::OkStatus();
}

absl::Status Scan(Reduction reduction, const Tensor& x, int dim, const Tensor& out) {
  const Dims order = MoveToEnd(x.rank(), {dim});
  XF_ASSIGN_OR_RETURN(const Tensor rows, RowMajor(Permuted(x, order)));
  XF_ASSIGN_OR_RETURN(const Tensor totals, Tensor::Empty(x.dtype, rows.sizes));
  const int bytes = ByteSize(x.dtype);
  for (int64_t start = 0, count = x.numel(); start < count; start += x.sizes[dim]) {
    Accumulator total(reduction, x.dtype);
    for (int64_t i = start; i < start + x.sizes[dim]; ++i) {
      total.Add(LoadBits(rows.data(), bytes, i));
      StoreBits(totals.data(), bytes, i, total.Result());
    }
  }
  Copy(totals, Permuted(out, order));
  return absl::OkStatus();
}

}  // namespace crossfuse::reference
