// Turns the dots of one product into pieces that pack their operands, and microkernels. Where the
// sums go, and what becomes of them, is up to the class that derives from this.
#pragma once

#include <memory>
#include <string>

#include "schedule/contraction/decompose.h"

namespace crossfuse::cpu {

inline Expr CeilDiv(const Expr& a, const Expr& b) { return FloorDiv(a + b - 1, b); }
inline Expr RoundUp(const Expr& count, int64_t unit) { return CeilDiv(count, unit) * unit; }
inline int RoundUp(int count, int unit) { return (count + unit - 1) / unit * unit; }

class OperandPiece;

class DotDecomposer {
 protected:
  DotDecomposer(const MachineModel& machine, const Kernel& kernel, Contraction c,
                const ContractionSchedule& s, int chunk, Decomposition& out);

  // Adds the product to the table, with its sizes, blocks and dots. The sums' strides come first.
  table::ContractionT& DescribeProduct(int section);
  std::unique_ptr<table::OperandT> Describe(int buffer, DType dtype, const Strides& strides);

  int32_t Temporary(int slot) const { return static_cast<int32_t>(kernel_.buffers.size()) + slot; }
  // A kernel of one piece, whose packed operands have these types.
  Kernel Wrap(Section section, DType a, DType b, Access packed) const;

  const MachineModel& machine_;
  const Kernel& kernel_;
  const ContractionSchedule s_;
  const Contraction c_;
  const Roles& roles_;
  const Section& section_;
  const Expr m_, n_;
  const int chunk_;
  Expr sums_m_, sums_n_, sums_size_;  // In elements. The size is that of one matrix, or of a tile.
  Decomposition& out_;
  std::vector<Buffer> tiles_;  // The temporaries that follow the sums.
  bool ranged_rows_ = false;   // A task may have any number of rows.
  // The large operand is read once, and seldom found in the cache however small it is. A decoder's
  // keys and values are such, since all its weights go by between two of their uses.
  bool cold_ = false;

 private:
  std::unique_ptr<table::DotT> DescribeDot(int i, const table::ContractionT& t);
  std::unique_ptr<table::OperandT> DescribeSource(const Operand& operand);
  std::unique_ptr<table::OperandT> DescribeNested(const DotRoles& dot, int group);
  size_t AddPacking(OperandPiece& piece, int slot, int32_t value, const Expr& index, int lanes);
  int LinePitch(DType dtype) const;
  DType PackedTypeOfB(int i) const;
  void PackA(int i, table::DotT& out);
  void PackB(int i, table::DotT& out);
  int AddDotRows(int i);
  int LayAcross(const OperandPiece& piece, int32_t a, Schedule& schedule) const;
  bool NeedsPrefetch(const DotRoles& dot) const;
  std::string AddMicrokernel(int i, const table::DotT& out);
};

}  // namespace crossfuse::cpu
