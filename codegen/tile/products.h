// Takes a dot out of its section, for the matrix cores. Those read and write only strided matrices,
// so the vector cores do the rest before and after them, through the workspace:
//
//   y[m, n] = max(dot(x[m, k], cast(w[n, k])), 0)    =>    1. packed[n, k] = cast(w[n, k])
//                                                          2. sums = x packed'
//                                                          3. y[m, n] = max(sums[m, n], 0)
#pragma once

#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "tile/schedule.h"

namespace crossfuse::tile {

// "Unsupported" for the forms of attention, for types that no unit takes, and for products that are
// better as sums on the vector cores. The host then writes them out. No size matters.
absl::Status CheckProducts(const Section& section, const Context& context);

// The roles of one dot's axes, and where its matrices can stay.
class MatrixProduct {
 public:
  struct Operand {
    int32_t value = 0;
    std::vector<int> lines;  // The axes along which only it varies.
    // Unless it is read where it lies, the axes of its packed copy, from the outermost.
    std::optional<std::vector<int>> packed;
  };

  // The dot has passed CheckProducts.
  MatrixProduct(const Section& section, int stage, const Context& context);

  const Operand& operand(int side) const { return operands_[side]; }
  // The section's only store, if that is all that it does and the unit can do it.
  const Store* direct_store() const { return direct_store_; }
  // The order of the sums' axes in the workspace.
  std::vector<int> SumAxes() const;

  // The loops, with the places of the matrices that stay where they are. The others' are left open.
  MatrixNest Nest() const;
  // Fills in where matrix 0 (a), 1 (b) or 2 (the sums) lies.
  void Place(MatrixNest& nest, int matrix, int buffer, DType dtype, const Expr& index) const;

 private:
  bool IsReadInPlace(const Operand& operand) const;
  std::vector<int> ChoosePacking(const Operand& operand) const;
  const Store* FindDirectStore(int32_t result, const Context& context) const;
  std::vector<int> Run(const std::vector<int>& axes) const;

  const Section& section_;
  const MatrixUnit* unit_ = nullptr;
  std::vector<int> batch_, terms_;
  Operand operands_[2];
  const Store* direct_store_ = nullptr;
};

// The number of the present position, if these axes lie in this order.
Expr PositionAlong(const Section& section, const std::vector<int>& axes);
uint64_t MaskOf(const std::vector<int>& axes);

// Gives `to` these old axes in this order, all of them parallel, and takes the others at 0.
SectionRewriter MapOver(const Section& from, Section& to, const std::vector<int>& axes);

}  // namespace crossfuse::tile
