// The nodes that move elements without changing them.
#include <algorithm>
#include <cstring>
#include <vector>

#include "crossfuse/device_api/status.h"
#include "reference/kernels.h"

namespace crossfuse::reference {
namespace {

template <int kBytes>
void CopyDims(const Tensor& from, const Tensor& to, int dim, const char* source, char* target) {
  if (dim == to.rank()) {
    std::memcpy(target, source, kBytes);
    return;
  }
  const int64_t size = to.sizes[dim];
  const int64_t source_step = size == 1 ? 0 : from.strides[dim] * kBytes;
  const int64_t target_step = size == 1 ? 0 : to.strides[dim] * kBytes;
  if (dim + 1 == to.rank()) {
    for (int64_t i = 0; i < size; ++i) {
      std::memcpy(target + i * target_step, source + i * source_step, kBytes);
    }
    return;
  }
  for (int64_t i = 0; i < size; ++i) {
    CopyDims<kBytes>(from, to, dim + 1, source + i * source_step, target + i * target_step);
  }
}

// For each element that a gather from a row-major tensor of these sizes reads, its position there.
absl::StatusOr<std::vector<int64_t>> Positions(const Sizes& sizes, absl::Span<const Tensor> indices,
                                               const Dims& dims) {
  const Sizes strides = RowMajorStrides(sizes);
  std::vector<int64_t> positions(indices[0].numel(), 0);
  for (size_t k = 0; k < dims.size(); ++k) {
    XF_ASSIGN_OR_RETURN(const Tensor index, RowMajor(indices[k]));
    for (size_t i = 0; i < positions.size(); ++i) {
      const auto at = static_cast<int64_t>(LoadBits(index.data(), 8, i));
      if (at < 0 || at >= sizes[dims[k]]) {
        return absl::OutOfRangeError(
            absl::StrCat("index ", at, " is out of range for size ", sizes[dims[k]]));
      }
      positions[i] += at * strides[dims[k]];
    }
  }
  for (const int dim : OtherDims(static_cast<int>(sizes.size()), dims)) {
    std::vector<int64_t> longer;
    longer.reserve(positions.size() * sizes[dim]);
    for (const int64_t position : positions) {
      for (int64_t j = 0; j < sizes[dim]; ++j) longer.push_back(position + j * strides[dim]);
    }
    positions = std::move(longer);
  }
  return positions;
}

}  // namespace

Tensor View(const Tensor& x, Sizes sizes, Sizes strides, int64_t offset) {
  Tensor view = x;
  view.sizes = std::move(sizes);
  view.strides = std::move(strides);
  view.offset += offset * ByteSize(x.dtype);
  return view;
}

Tensor Permuted(const Tensor& x, const Dims& order) {
  Sizes sizes, strides;
  for (const int dim : order) {
    sizes.push_back(x.sizes[dim]);
    strides.push_back(x.strides[dim]);
  }
  return View(x, sizes, strides);
}

Dims OtherDims(int rank, const Dims& dims) {
  Dims others;
  for (int dim = 0; dim < rank; ++dim) {
    if (std::find(dims.begin(), dims.end(), dim) == dims.end()) others.push_back(dim);
  }
  return others;
}

void Copy(const Tensor& from, const Tensor& to) {
  if (to.numel() == 0) return;
  const auto* source = static_cast<const char*>(from.data());
  auto* target = static_cast<char*>(to.data());
  switch (ByteSize(to.dtype)) {
    case 1: return CopyDims<1>(from, to, 0, source, target);
    case 2: return CopyDims<2>(from, to, 0, source, target);
    case 4: return CopyDims<4>(from, to, 0, source, target);
    default: return CopyDims<8>(from, to, 0, source, target);
  }
}

absl::StatusOr<Tensor> RowMajor(const Tensor& x) {
  if (x.strides == RowMajorStrides(x.sizes)) return x;
  XF_ASSIGN_OR_RETURN(Tensor copy, Tensor::Empty(x.dtype, x.sizes));
  Copy(x, copy);
  return copy;
}

void Broadcast(const Tensor& x, const Dims& dims, const Tensor& out) {
  Sizes strides(out.rank(), 0);
  for (int d = 0; d < x.rank(); ++d) {
    if (x.sizes[d] != 1) strides[dims[d]] = x.strides[d];
  }
  Copy(View(x, out.sizes, strides), out);
}

void Slice(const Tensor& x, const Sizes& starts, absl::Span<const int64_t> steps,
           const Tensor& out) {
  if (out.numel() == 0) return;
  Sizes strides;
  int64_t offset = 0;
  for (int d = 0; d < x.rank(); ++d) {
    strides.push_back(out.sizes[d] == 1 ? 0 : x.strides[d] * steps[d]);
    offset += x.strides[d] * starts[d];
  }
  Copy(View(x, out.sizes, strides, offset), out);
}

void Window(const Tensor& x, int dim, int64_t step, int64_t dilation, const Tensor& out) {
  if (out.numel() == 0) return;
  Sizes strides = x.strides;
  strides.push_back(out.sizes.back() == 1 ? 0 : x.strides[dim] * dilation);
  strides[dim] = out.sizes[dim] == 1 ? 0 : x.strides[dim] * step;
  Copy(View(x, out.sizes, strides), out);
}

void Pad(const Tensor& x, const Tensor& fill, const Sizes& low, const Tensor& out) {
  Broadcast(fill, {}, out);
  Sizes kept;
  int64_t source = 0, target = 0;
  for (int d = 0; d < x.rank(); ++d) {
    const int64_t begin = std::max<int64_t>(low[d], 0);
    const int64_t end = std::min(low[d] + x.sizes[d], out.sizes[d]);
    if (end <= begin) return;
    kept.push_back(end - begin);
    source += (begin - low[d]) * x.strides[d];
    target += begin * out.strides[d];
  }
  Copy(View(x, kept, x.strides, source), View(out, kept, out.strides, target));
}

void Cat(absl::Span<const Tensor> parts, int dim, const Tensor& out) {
  int64_t start = 0;
  for (const Tensor& part : parts) {
    Copy(part, View(out, part.sizes, out.strides, start * out.strides[dim]));
    start += part.sizes[dim];
  }
}

void Iota(int dim, const Tensor& out) {
  for (int64_t i = 0, count = out.numel(); i < count; ++i) {
    StoreBits(out.data(), 8, i, i / out.strides[dim] % out.sizes[dim]);
  }
}

absl::Status Gather(const Tensor& x, absl::Span<const Tensor> indices, const Dims& dims,
                    const Tensor& out) {
  XF_ASSIGN_OR_RETURN(const Tensor source, RowMajor(x));
  XF_ASSIGN_OR_RETURN(const auto positions, Positions(x.sizes, indices, dims));
  const int bytes = ByteSize(x.dtype);
  for (size_t i = 0; i < positions.size(); ++i) {
    StoreBits(out.data(), bytes, i, LoadBits(source.data(), bytes, positions[i]));
  }
  return absl::OkStatus();
}

absl::Status Scatter(const Tensor& x, const Tensor& updates, absl::Span<const Tensor> indices,
                     const Dims& dims, std::optional<Reduction> combine, const Tensor& out) {
  XF_ASSIGN_OR_RETURN(const Tensor source, RowMajor(updates));
  XF_ASSIGN_OR_RETURN(const auto positions, Positions(x.sizes, indices, dims));
  const int bytes = ByteSize(x.dtype);
  Copy(x, out);
  if (!combine) {
    for (size_t i = 0; i < positions.size(); ++i) {
      StoreBits(out.data(), bytes, positions[i], LoadBits(source.data(), bytes, i));
    }
    return absl::OkStatus();
  }
  std::vector<std::optional<Accumulator>> totals(out.numel());
  for (size_t i = 0; i < positions.size(); ++i) {
    std::optional<Accumulator>& total = totals[positions[i]];
    if (!total) total.emplace(*combine, x.dtype).Add(LoadBits(out.data(), bytes, positions[i]));
    total->Add(LoadBits(source.data(), bytes, i));
  }
  for (size_t i = 0; i < totals.size(); ++i) {
    if (totals[i]) StoreBits(out.data(), bytes, i, totals[i]->Result());
  }
  return absl::OkStatus();
}

}  // namespace crossfuse::reference
