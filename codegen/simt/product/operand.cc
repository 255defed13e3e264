#include "simt/product/operand.h"

#include <algorithm>
#include <utility>

#include "simt/product/pairs.h"

namespace crossfuse::simt {

using enum Direction;

bool CanCopy(const Operand& operand, const Layout& layout) {
  return operand.IsLoad() && operand.dtype() != DType::kBool &&
         (layout.lanes == 1 || operand.LoadWidth(layout) == layout.lanes) &&
         layout.lanes * ByteSize(operand.dtype()) >= 4;
}

OperandEmitter::OperandEmitter(Part& code, const Kernel& kernel, const Operand& operand,
                               const Layout& layout, Direction dense, Offset size,
                               Distribution distribution, const Value& batch,
                               const Value& first_line)
    : code_(code),
      operand_(operand),
      layout_(layout),
      size_(size),
      distribution_(std::move(distribution)),
      facts_(kernel, operand.section),
      body_(code, facts_, layout_, no_arrays_),
      runs_(Runs(distribution_, dense, layout.lanes * operand.period())) {
  const Section& section = operand.section;
  std::vector<int32_t> invariants;
  for (int32_t id : Slice(section, operand.values)) {
    if (!(facts_.dependence(id).axes & section.inner_axes())) {
      invariants.push_back(id);
    } else if (section.body[id].kind == Instr::Kind::kLoad &&
               !(facts_.accesses()[facts_.AccessOf(id)].indirect_axes & section.inner_axes())) {
      loads_.push_back(id);
    }
  }

  Expr lines = 1;
  for (int axis : operand.lines) lines = lines * section.extents[axis];
  const Value first = code.Let(first_line + FirstAlong(code, distribution_, kDown, code.thread));
  const Value has_terms =
      operand.depth().min() > 0 ? true : code.Let(code.Uniform(operand.depth()) != 0);
  for (const Run& run : runs_) {
    if (lines_.contains(run.first.row)) continue;
    const Value line = code.Let(first + run.first.row);
    const Value inside =
        lines.divisor() % size.row == 0 ? true : code.Let(line < code.Uniform(lines));
    Place& place = lines_[run.first.row] =
        body_.NewPlace(section.parallel_axes(), inside & has_terms, layout.axis, layout.lanes);
    SetPositions(body_, operand.batch, batch, place);
    SetPositions(body_, operand.lines, line, place);
    body_.Compute(invariants, {place});
  }
}

std::vector<OperandEmitter::Vector> OperandEmitter::Locate(const Terms& terms) {
  const Value first =
      code_.Let(terms.first + FirstAlong(code_, distribution_, kAcross, code_.thread));
  std::map<int, Place> columns;
  std::vector<Vector> vectors;
  for (const Run& run : runs_) {
    const auto [entry, is_new] = columns.try_emplace(run.first.column);
    if (is_new) {
      // Where tiles are whole, the test is the same for all threads.
      const Value term = code_.Let(first + run.first.column);
      const bool whole = operand_.depth().divisor() % size_.column == 0;
      const Value inside = code_.Let((whole ? terms.first : term) < terms.end);
      entry->second =
          body_.NewPlace(operand_.section.inner_axes(), inside, layout_.axis, layout_.lanes);
      SetPositions(body_, operand_.terms, code_.Let(term / operand_.period()), entry->second);
    }
    vectors.push_back({run, {lines_.at(run.first.row), entry->second}});
  }
  return vectors;
}

void OperandEmitter::Copy(const Terms& terms, const SharedTile& tile, const Value& base) {
  const MemoryAccess& access = facts_.accesses()[facts_.AccessOf(operand_.values[0])];
  const Value copies = IsFirstHolder(code_, distribution_, code_.thread);
  for (const auto& [run, position] : Locate(terms)) {
    const Value wanted = position.valid() & body_.MayAccess(access, position);
    code_.Do(
        CopyAsync(tile.Address({base}, distribution_, run.first), body_.Address(access, position),
                  layout_.lanes * ByteSize(access.dtype), wanted),
        copies);
  }
}

OperandEmitter::LoadKey OperandEmitter::KeyOf(int32_t load, const Position& position) const {
  const bool has_lines = facts_.dependence(load).axes & position.kept.axes;
  return {load, has_lines ? position.kept.id : 0, position.swept.id};
}

int OperandEmitter::WidthOf(int32_t load, const Position& position) const {
  const bool varies = position.LanesAlong(facts_.dependence(load).axes) > 1;
  return varies ? layout_.widths[facts_.AccessOf(load)] : 0;
}

int OperandEmitter::CountAccesses(int32_t load, const Position& position) const {
  const int width = WidthOf(load, position);
  return width == 0 ? 1 : position.lanes() / width;
}

Lanes OperandEmitter::Fetch(const Terms& terms) {
  Lanes fetched;
  std::map<LoadKey, bool> seen;
  for (const auto& [run, position] : Locate(terms)) {
    for (int32_t load : loads_) {
      if (std::exchange(seen[KeyOf(load, position)], true)) continue;
      const MemoryAccess& access = facts_.accesses()[facts_.AccessOf(load)];
      const int width = std::max(WidthOf(load, position), 1);
      const Value inside = position.ValidAlong(facts_.dependence(load).axes);
      for (int i = 0; i < CountAccesses(load, position); ++i) {
        const Value wanted = inside & body_.MayAccess(access, position, i * width);
        const Value from = body_.Address(access, position, i * width);
        fetched.push_back(LoadIf(code_, wanted, PackedAt(from, access.dtype, width)));
      }
    }
  }
  return fetched;
}

Lanes OperandEmitter::Finish(const Terms& terms, const Lanes& fetched) {
  Lanes elements(CountElements(distribution_));
  std::map<LoadKey, Lanes> loaded;
  auto next = fetched.begin();
  for (const auto& [run, position] : Locate(terms)) {
    for (int32_t load : loads_) {
      const auto [entry, is_new] = loaded.try_emplace(KeyOf(load, position));
      if (!is_new) continue;
      const int width = std::max(WidthOf(load, position), 1);
      Lanes lanes;
      for (int i = 0; i < CountAccesses(load, position); ++i) {
        const Value& packed = entry->second.emplace_back(*next++);
        for (int lane = 0; lane < width; ++lane) {
          lanes.push_back(Unpack(operand_.section.body[load].dtype, width, packed, lane));
        }
      }
      body_.Define(load, position, std::move(lanes));
    }
    const Lanes values = Compute(position, loaded);
    for (int i = 0; i < values.size(); ++i) elements[run.elements[i]] = values[i];
  }
  return elements;
}

// Terms past the end must be zeros after the operand's ops. Lines past the end may be anything.
Lanes OperandEmitter::Compute(const Position& position, const std::map<LoadKey, Lanes>& loaded) {
  const DType dtype = operand_.dtype();
  const int period = operand_.period(), count = position.lanes() * period;
  const bool zeroed = operand_.depth().divisor() % size_.column == 0 ||
                      (operand_.IsLoad() && std::ranges::count(loads_, operand_.values[0]) != 0);
  const auto masked = [&](const Value& x) {
    return zeroed ? x : code_.Let(c::Select(position.swept.valid, x, c::Constant(x.type(), 0)));
  };
  const auto element = [&](int i) {
    return PairEmitter::Element{operand_.values[i % period], i / period};
  };
  const auto find = [&](PairEmitter::Element load) -> std::optional<PairEmitter::Loaded> {
    const auto entry = loaded.find(KeyOf(load.instr, position));
    if (entry == loaded.end()) return std::nullopt;
    const int width = std::max(WidthOf(load.instr, position), 1);
    const int lane = WidthOf(load.instr, position) == 0 ? 0 : load.lane;
    const int bit = lane % width * BitWidth(operand_.section.body[load.instr].dtype);
    const Value& packed = entry->second[lane / width];
    return {{packed.type().is_scalar() ? c::Cast(c::kU32, packed) : c::Lane(packed, bit / 32),
             bit % 32}};
  };
  Lanes values;
  if (ComputeType(dtype) == dtype || count == 1) {
    for (int i = 0; i < count; ++i) {
      values.push_back(masked(At(body_.Get(element(i).instr, position), element(i).lane)));
    }
    return values;
  }
  PairEmitter pairs(body_, position, dtype, find);
  for (int i = 0; i < count; i += 2) {
    const Value pair = masked(pairs.Pair(element(i), element(i + 1)));
    for (int half : {0, 1}) values.push_back(Unpack(dtype, 2, pair, half));
  }
  return values;
}

}  // namespace crossfuse::simt
