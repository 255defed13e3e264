#include "schedule/contraction/dots.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/section_rewriter.h"
#include "schedule/normalize.h"

namespace crossfuse::cpu {

// A section over the batch, some lines and k, to which an operand can be copied.
class OperandPiece {
 public:
  // With `group` above 1, k is one axis that counts groups of so many.
  OperandPiece(const Roles& roles, const Axes& lines, const Axes& k, int group = 1)
      : roles_(roles), old_k_(k), group_(group), positions_(roles.section->rank(), 0) {
    const auto add = [&](Axes& role, const Expr& extent) {
      role.push_back(section.rank());
      section.extents.push_back(extent);
      return section.axis(role.back());
    };
    const auto add_all = [&](Axes& role, const Axes& old) {
      for (int axis : old) positions_[axis] = add(role, roles.section->extents[axis]);
      if (old.empty()) add(role, 1);
    };
    add_all(batch, roles.batch);
    add_all(this->lines, lines);
    if (group == 1) {
      add_all(this->k, k);
    } else {
      add(this->k, CeilDiv(roles.Count(k), group));
    }
    section.parallel = section.rank();
  }

  Expr Line() const { return Roles{&section}.Position(lines); }
  Expr Step() const { return Roles{&section}.Position(k); }

  // A last axis, of no role, that counts through each group.
  Expr AddMembers() {
    section.extents.emplace_back(group_);
    return section.axis(section.parallel++);
  }

  // The operand in this type. Of a group it is the given member, or zero beyond the end of k.
  int32_t Copy(int32_t value, DType dtype, const Expr& member = 0) {
    std::vector<Expr> positions = positions_;
    const Expr count = roles_.Count(old_k_), at = Step() * group_ + member;
    Expr inner = 1;
    for (auto axis = old_k_.rbegin(); axis != old_k_.rend() && group_ > 1; ++axis) {
      const Expr extent = Max(roles_.section->extents[*axis], 1);
      positions[*axis] =
          *axis == old_k_[0] ? FloorDiv(at, inner) : Mod(FloorDiv(at, inner), extent);
      inner = inner * extent;
    }
    SectionRewriter rewriter(*roles_.section, section, std::move(positions));
    const size_t start = section.body.size();
    const int32_t x = rewriter.Cast(rewriter.Copy(value), dtype);
    if (member == 0 || count.divisor() % group_ == 0) return x;
    const Expr inside = count - 1 - at;
    for (size_t i = start; i < section.body.size(); ++i) {
      Instr& instr = section.body[i];
      if (instr.kind == Instr::Kind::kLoad || IsCheck(instr)) instr.guard.push_back(inside);
    }
    return rewriter.Apply(Op::kSelect, {rewriter.Test({inside}), x, rewriter.Constant({dtype, 0})});
  }

  // Merges what the epilogue, or the other operand, had to keep apart.
  void MergeAxesOfRoles() {
    const std::vector<int> numbers = MergeAxes(
        section, [&](int axis) { return axis != lines[0] && axis != k[0] && axis <= k.back(); });
    for (Axes* role : {&batch, &lines, &k}) {
      for (int& axis : *role) axis = numbers[axis];
      role->erase(std::unique(role->begin(), role->end()), role->end());
    }
  }

  Section section;
  Axes batch, lines, k;

 private:
  const Roles& roles_;
  const Axes& old_k_;
  const int group_;
  std::vector<Expr> positions_;
};

namespace {

std::optional<int64_t> AsConstant(const Expr& e) {
  return e.is_constant() ? std::optional(e.constant()) : std::nullopt;
}

// The sizes of tiles that cover any count: the full one, and then those that the rest can have. If
// it can have any, tiles of up to `most_rest` cover it.
std::vector<int> TileSizes(int full, const Expr& count, int most_rest) {
  std::vector<int> sizes;
  if (!count.is_constant()) {
    for (int size = full; size > 0; size = std::min(size - 1, most_rest)) sizes.push_back(size);
    return sizes;
  }
  if (count.constant() >= full) sizes.push_back(full);
  if (count.constant() % full != 0) sizes.push_back(static_cast<int>(count.constant() % full));
  return sizes;
}

// The members of a group as one i32, with the first in its low bits.
int32_t PackGroup(OperandPiece& piece, int32_t value, const Multiply& multiply) {
  SectionBuilder b(piece.section);
  const auto apply = [&](Op op, int32_t x, int64_t constant) {
    return b.Apply(op, {x, b.Constant(Literal::FromInt(DType::kI32, constant))});
  };
  const int bits = BitWidth(multiply.b);
  int32_t word = -1;
  for (int member = 0; member < multiply.group; ++member) {
    int32_t x = piece.Copy(value, multiply.b, member);
    if (IsFloat(multiply.b)) {
      x = b.Add(
          {.kind = Instr::Kind::kOp, .dtype = DType::kI16, .op = Op::kBitcast, .operands = {x}});
    }
    x = apply(Op::kShl, apply(Op::kAnd, b.Cast(x, DType::kI32), (1 << bits) - 1), member * bits);
    word = member == 0 ? x : b.Apply(Op::kOr, {word, x});
  }
  return word;
}

// Whether b's buffer, if it is read as i32, has each group as one element.
bool LiesInWords(const Roles& roles, const DotRoles& dot, const Multiply& multiply) {
  const Operand& b = dot.b;
  const auto is_whole = [&](const Expr& e) { return e.divisor() % multiply.group == 0; };
  return b.is_load && b.load->dtype == multiply.b && b.strides->step == 1 &&
         is_whole(roles.Count(dot.k)) && is_whole(b.strides->offset) && is_whole(b.strides->line) &&
         std::ranges::all_of(b.strides->batch, is_whole);
}

int32_t LoadWords(OperandPiece& piece, const Operand& b, int group) {
  Expr first = b.strides->offset + b.strides->line * piece.Line();
  for (size_t i = 0; i < b.strides->batch.size(); ++i) {
    first = first + b.strides->batch[i] * piece.section.axis(piece.batch[i]);
  }
  return SectionBuilder(piece.section)
      .Load(b.load->ref, DType::kI32, FloorDiv(first, group) + piece.Step());
}

}  // namespace

DotDecomposer::DotDecomposer(const MachineModel& machine, const Kernel& kernel, Contraction c,
                             const ContractionSchedule& s, int chunk, Decomposition& out)
    : machine_(machine),
      kernel_(kernel),
      s_(s),
      c_(std::move(c)),
      roles_(c_.roles),
      section_(*roles_.section),
      m_(roles_.Count(roles_.m)),
      n_(roles_.Count(roles_.n)),
      chunk_(chunk),
      out_(out) {}

table::ContractionT& DotDecomposer::DescribeProduct(int section) {
  auto& t = *out_.table.contractions.emplace_back(std::make_unique<table::ContractionT>());
  t.section = section;
  for (int axis : roles_.batch) t.batch.push_back(out_.Add(section_.extents[axis]));
  t.m = out_.Add(m_);
  t.n = out_.Add(n_);
  t.rows = s_.rows;
  t.columns = s_.columns;
  t.depth = s_.depth;
  t.width = s_.width;
  t.chunk = chunk_;
  t.sum_type = static_cast<uint8_t>(c_.multiplies[0].sum);
  t.sums_m = out_.Add(sums_m_);
  t.sums_n = out_.Add(sums_n_);
  t.sums_size = out_.Add(sums_size_);
  for (int i = 0; i < std::ssize(roles_.dots); ++i) t.dots.push_back(DescribeDot(i, t));
  return t;
}

Kernel DotDecomposer::Wrap(Section section, DType a, DType b, Access packed) const {
  Kernel kernel{kernel_.symbols, kernel_.buffers, kernel_.scalars, {}, kernel_.numerics};
  kernel.buffers.insert(kernel.buffers.end(), {{a, packed}, {b, packed}});
  for (const Multiply& multiply : c_.multiplies) kernel.buffers.push_back({multiply.sum});
  kernel.buffers.insert(kernel.buffers.end(), tiles_.begin(), tiles_.end());
  kernel.sections.push_back(std::move(section));
  return kernel;
}

// Ends a piece with its store to a temporary.
size_t DotDecomposer::AddPacking(OperandPiece& piece, int slot, int32_t value, const Expr& index,
                                 int lanes) {
  piece.section.stores.push_back({.buffer = Temporary(slot), .index = index, .value = value});
  piece.MergeAxesOfRoles();
  const DType dtype = piece.section.body[value].dtype;
  out_.parts.push_back(
      {Normalize(Wrap(piece.section, dtype, dtype, Access::kWrite), /*keep_axes=*/true), lanes});
  return out_.parts.size() - 1;
}

std::unique_ptr<table::OperandT> DotDecomposer::Describe(int buffer, DType dtype,
                                                         const Strides& strides) {
  auto out = std::make_unique<table::OperandT>();
  const int bytes = ByteSize(dtype);
  out->buffer = buffer;
  out->offset = out_.Add(strides.offset * bytes);
  out->source_line = out_.Add(strides.line * bytes);
  out->source_step = out_.Add(strides.step * bytes);
  for (const Expr& stride : strides.batch) out->source_batch.push_back(out_.Add(stride * bytes));
  return out;
}

std::unique_ptr<table::OperandT> DotDecomposer::DescribeSource(const Operand& operand) {
  return operand.strides ? Describe(operand.load->ref, operand.load->dtype, *operand.strides)
                         : std::make_unique<table::OperandT>();
}

std::unique_ptr<table::OperandT> DotDecomposer::DescribeNested(const DotRoles& dot, int group) {
  const NestedStrides& nested = *dot.a.nested;
  const DType dtype = dot.a.load->dtype;
  std::unique_ptr<table::OperandT> out = Describe(dot.a.load->ref, dtype, nested.base);
  const auto list = [&](const Axes& axes, const std::vector<Expr>& strides, int last_unit) {
    std::vector<table::Stride> listed = {{out_.Add(1), out_.Add(0)}};
    for (size_t i = 0; i < axes.size(); ++i) {
      const int unit = i + 1 == axes.size() ? last_unit : 1;
      listed.emplace_back(out_.Add(FloorDiv(section_.extents[axes[i]], unit)),
                          out_.Add(strides[i] * unit * ByteSize(dtype)));
    }
    return listed;
  };
  out->lines = list(roles_.m, nested.lines, 1);
  out->steps = list(dot.k, nested.steps, group);
  return out;
}

int DotDecomposer::LinePitch(DType dtype) const {
  const int line = kCacheLineBytes / ByteSize(dtype);
  return RoundUp(s_.depth, 2 * line) + line;
}

// A strip of a keeps the orientation that it has in memory, since it is only ever broadcast.
void DotDecomposer::PackA(int i, table::DotT& out) {
  const DotRoles& dot = roles_.dots[i];
  const Multiply& multiply = c_.multiplies[i];
  const bool across = dot.a.along_lines && multiply.group == 1;
  const int strip =
      RoundUp(dot.a.along_lines ? chunk_ : std::max(kStripElements / s_.depth, 1), s_.rows);
  const int line = across ? 1 : LinePitch(multiply.a), step = across ? strip : 1;
  OperandPiece piece(roles_, roles_.m, dot.k);
  const int32_t value = piece.Copy(dot.a.value, multiply.a);
  const size_t part = AddPacking(piece, kPackedA, value, piece.Line() * line + piece.Step() * step,
                                 across ? c_.lanes : kMostLanes);
  out.a->pack = out_.AddPiece(part, {piece.batch, piece.lines, {}, piece.k}, {strip, 1, s_.depth});
  out.a->line = line * ByteSize(multiply.a);
  out.a->step = step * ByteSize(multiply.a) * multiply.group;
  out.strip = out.rows_ahead = strip;
}

// The dot form widens integers in registers.
DType DotDecomposer::PackedTypeOfB(int i) const {
  const DType own = section_.body[roles_.dots[i].b.value].dtype;
  return s_.dot_form && IsInteger(own) ? own : c_.multiplies[i].b;
}

void DotDecomposer::PackB(int i, table::DotT& out) {
  const DotRoles& dot = roles_.dots[i];
  const Multiply& multiply = c_.multiplies[i];
  const int group = s_.dot_form ? 1 : multiply.group;
  OperandPiece piece(roles_, roles_.n, dot.k, group);
  // The members of a fold each have a lane, and those of any other group share one.
  const bool moves = group > 1 && multiply.fold > 1;
  const Expr member = moves ? piece.AddMembers() : 0;
  const bool as_words = group > 1 && !moves && LiesInWords(roles_, dot, multiply);
  int32_t value = as_words              ? LoadWords(piece, dot.b, group)
                  : group > 1 && !moves ? PackGroup(piece, dot.b.value, multiply)
                                        : piece.Copy(dot.b.value, PackedTypeOfB(i), member);
  if (SectionBuilder b(piece.section); multiply.biased) {
    const DType bits = b.TypeOf(value);
    value = b.Apply(Op::kXor, {value, b.Constant(Literal::FromInt(bits, 0x80808080))});
  }
  const DType dtype = piece.section.body[value].dtype;
  const int line = s_.dot_form ? LinePitch(dtype) : moves ? group : 1;
  const int step = s_.dot_form ? 1 : s_.columns * line;
  const size_t part =
      AddPacking(piece, kPackedB, value, piece.Line() * line + piece.Step() * step + member,
                 s_.dot_form ? kMostLanes : c_.lanes);
  if (as_words) out_.parts[part].kernel.buffers[dot.b.load->ref].dtype = DType::kI32;
  // Either way, the tile reads a few long runs.
  const PieceTile tile = s_.dot_form     ? PieceTile{1, s_.columns, s_.depth}
                         : dot.b.along_k ? PieceTile{1, s_.columns, kTransposedDepth}
                                         : PieceTile{1, s_.columns, kPackedLines};
  out.b->pack = out_.AddPiece(part, {piece.batch, {}, piece.lines, piece.k}, tile, group);
  if (!s_.dot_form && !dot.b.along_k) out.packed_lines = kPackedLines * group;
  out.b->line = line * ByteSize(dtype);
  out.b->step = step * ByteSize(dtype) * (multiply.group / group);
}

// Rows of a, each against the lines of one panel of b.
int DotDecomposer::AddDotRows(int i) {
  const DotRoles& dot = roles_.dots[i];
  const DType dtype = PackedTypeOfB(i), sum = c_.multiplies[i].sum;
  OperandPiece piece(roles_, roles_.m, dot.k);
  Section& section = piece.section;
  section.parallel = piece.k[0];
  const DType own = section_.body[dot.a.value].dtype;
  const int32_t a = piece.Copy(dot.a.value, IsInteger(own) ? own : dtype);
  SectionBuilder builder(section);
  for (int64_t column = 0; column < s_.columns; ++column) {
    const int32_t b =
        builder.Load(Temporary(kPackedB), dtype, column * LinePitch(dtype) + piece.Step());
    section.stores.push_back({.scope = Store::Scope::kRow,
                              .buffer = Temporary(kFirstSums + i),
                              .index = column * sums_n_ + piece.Line(),
                              .value = builder.Dot(a, b, section.inner_axes()),
                              .mode = Store::Mode::kCombine});
  }
  piece.MergeAxesOfRoles();
  Schedule schedule{.kind = Schedule::Kind::kDots,
                    .order = std::vector<int>(section.rank()),
                    .tail_lanes = c_.lanes * c_.multiplies[i].group,
                    .piece = true};
  std::iota(schedule.order.begin(), schedule.order.end(), 0);
  int depth = s_.depth;
  if (s_.across) {
    depth = LayAcross(piece, a, schedule);
  } else {
    // A step takes a cache line of each row, or what there is of one in a group of weights.
    const int line = kCacheLineBytes / ByteSize(dot.a.load ? dot.a.load->dtype : sum);
    const uint64_t length = std::clamp<int64_t>(section.extents.back().max(), 0, line);
    schedule.lanes = std::max<int>(std::bit_floor(length), schedule.tail_lanes);
    schedule.rows = s_.rows;
    schedule.rows_ahead = cold_ ? kKeysAhead : 0;
  }
  out_.parts.push_back({Wrap(section, dtype, dtype, Access::kRead), 0, schedule});
  return out_.AddPiece(out_.parts.size() - 1, {piece.batch, piece.lines, {}, piece.k},
                       {chunk_, 1, depth});
}

// Lanes go along the axis that is contiguous in memory. Gives the most of k for one call.
int DotDecomposer::LayAcross(const OperandPiece& piece, int32_t a, Schedule& schedule) const {
  const Section& section = piece.section;
  const Instr* load = MainLoad(section, AnalyzeDependence(section), a);
  const auto stride = [&](int axis) { return load ? StrideOf(load->index, axis) : std::nullopt; };
  const auto move_last = [&](int axis) {
    std::erase(schedule.order, axis);
    schedule.order.push_back(axis);
  };
  const auto dense = std::ranges::find(piece.lines, Expr(1), stride);
  const int axis = dense == piece.lines.end() ? piece.lines.back() : *dense;
  // Two weights in a byte.
  const auto twin = std::ranges::find_if(piece.lines, [&](int other) {
    return other != axis && section.extents[other] == 2 && stride(other) == Expr(0);
  });
  schedule.rows = twin != piece.lines.end() && s_.rows % (2 * c_.lanes) == 0 ? 2 : 1;
  if (schedule.rows == 2) move_last(*twin);
  move_last(axis);
  const int64_t length = std::max<int64_t>(section.extents[axis].max() / c_.lanes, 1);
  schedule.lanes =
      c_.lanes * static_cast<int>(std::min<int64_t>(s_.rows / schedule.rows / c_.lanes, length));

  // Where the steps along k lie close together, a tile follows them as one stream. Otherwise each
  // is a stream, so a few at a time go by all the rows, while the next few are prefetched.
  const std::optional<Expr> step = stride(piece.k.back());
  const int bytes = load ? ByteSize(load->dtype) : 1;
  if (step && step->is_constant() && step->min() > 0 && step->min() <= kLongestNearStep / bytes) {
    schedule.rows_ahead = static_cast<int>(kBytesAheadAcross / bytes / step->constant());
    return std::min(s_.depth, kDeepestBlock);  // One accumulator adds them all.
  }
  schedule.rows_ahead = kFewestStreams;
  return kFewestStreams;
}

// Whether a b that is read in place comes from memory in lines that share pages. The processor's
// own prefetcher follows only one run in each page.
bool DotDecomposer::NeedsPrefetch(const DotRoles& dot) const {
  const int bytes = ByteSize(dot.b.load->dtype);
  const Expr elements = roles_.Count(roles_.batch) * roles_.Count(dot.k) * n_;
  return dot.b.load->ref < std::ssize(kernel_.buffers) &&
         dot.b.strides->step.max() < kPageBytes / bytes &&
         elements.max() > machine_.stream_bytes / bytes;
}

std::string DotDecomposer::AddMicrokernel(int i, const table::DotT& out) {
  const DotRoles& dot = roles_.dots[i];
  const Multiply& multiply = c_.multiplies[i];
  const bool reads_a = out.a->pack < 0 && dot.a.strides, reads_b = out.b->pack < 0;
  const auto bytes = [](const Expr& stride, DType dtype) {
    return AsConstant(stride * ByteSize(dtype));
  };
  const std::optional<Strides>& b = dot.b.panels ? dot.b.panels : dot.b.strides;
  const bool ragged = n_.divisor() % c_.vector_columns != 0;
  Microkernel kernel{
      .multiply = multiply,
      .lanes = c_.vector_columns,
      .columns = s_.columns,
      .heights = ranged_rows_ ? TileSizes(s_.rows, Expr::Symbol(0), 2) : TileSizes(s_.rows, m_, 1),
      .widths =
          TileSizes(s_.columns / c_.vector_columns, CeilDiv(n_, c_.vector_columns), s_.columns),
      .ragged_b = ragged && reads_b && !dot.b.padded,
      .ragged_sums = ragged && c_.IsDirect(s_),
      .last_lanes = static_cast<int>(AsConstant(n_).value_or(0) % c_.vector_columns),
      .a_line = reads_a ? bytes(dot.a.strides->line, multiply.a) : out.a->line,
      .a_step = reads_a ? bytes(dot.a.strides->step * multiply.group, multiply.a) : out.a->step,
      .b_step = reads_b ? bytes(b->step, multiply.b) : out.b->step,
      .b_ahead = reads_b && !dot.b.panels && NeedsPrefetch(dot),
      .panel_bytes = reads_b && dot.b.panels ? b->line.constant() * kCacheLineBytes : 0,
      .listed_a = !out.a->lines.empty()};
  if (dot.a.strides && dot.a.strides->step == 1) {
    kernel.ahead_bytes = ByteSize(dot.a.load->dtype) * multiply.group;
  }
  if (out.spread) kernel.a_line.reset();
  kernel.streams = out.spread > 0;
  if (!reads_b && dot.b.IsPrefetched()) {
    kernel.next_b_bytes = ByteSize(dot.b.load->dtype) * multiply.group;
  }
  std::vector<Microkernel>& all = out_.microkernels;
  const auto number = std::ranges::find(all, kernel) - all.begin();
  if (number == std::ssize(all)) all.push_back(std::move(kernel));
  return MicrokernelName(static_cast<int>(number));
}

std::unique_ptr<table::DotT> DotDecomposer::DescribeDot(int i, const table::ContractionT& t) {
  const DotRoles& dot = roles_.dots[i];
  auto out = std::make_unique<table::DotT>();
  out->k = out_.Add(roles_.Count(dot.k));
  out->group = c_.multiplies[i].group;
  out->strip = s_.dot_form && !s_.across ? RoundUp(kDotStripRows, s_.rows) : chunk_;
  out->rows_ahead = s_.rows;
  out->a = DescribeSource(dot.a);
  out->b = c_.ReadsPanels(i) ? Describe(dot.b.load->ref, DType::kF32, *dot.b.panels)
                             : DescribeSource(dot.b);
  if (!s_.dot_form && (s_.pack_a || !c_.CanReadA(i))) PackA(i, *out);
  if (!s_.dot_form && out->a->pack < 0 && dot.a.nested)
    out->a = DescribeNested(dot, c_.multiplies[i].group);
  if (s_.spread && !s_.dot_form && out->a->pack < 0 && dot.a.strides && dot.a.along_k) {
    out->spread = kDeepestBlock;
  }
  if (c_.ReadsPanels(i)) out->rows_by_panel = 2 * chunk_;
  // Siblings that pack one operand in one way have one piece, and so one copy.
  for (int j = 0; j < i && out->b->pack < 0; ++j) {
    const DotRoles& other = roles_.dots[j];
    if (other.b.value == dot.b.value && other.k == dot.k && c_.multiplies[j] == c_.multiplies[i]) {
      *out->b = *t.dots[j]->b;
      out->packed_lines = t.dots[j]->packed_lines;
    }
  }
  if (out->b->pack < 0 && (s_.pack_b || !c_.CanReadB(i))) PackB(i, *out);
  if (s_.dot_form) {
    out->piece = AddDotRows(i);
  } else {
    out->microkernel = AddMicrokernel(i, *out);
  }
  return out;
}

}  // namespace crossfuse::cpu
