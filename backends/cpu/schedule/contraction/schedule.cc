#include "schedule/contraction/schedule.h"

#include <algorithm>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/grid.h"
#include "schedule/schedule.h"

namespace crossfuse::cpu {

Contraction::Contraction(const Target& target, Roles assigned, const ContractionSchedule& form)
    : roles(std::move(assigned)), dot_form(form.dot_form) {
  const Section& section = *roles.section;
  for (const DotRoles& dot : roles.dots) {
    multiplies.push_back(ChooseMultiply(target, section.body[dot.a.value].dtype,
                                        section.body[dot.b.value].dtype, dot_form));
    lanes = 4 * target.width() / ByteSize(multiplies.back().sum);
    multiplies.back().group *= form.fold;
    multiplies.back().fold = form.fold;
    vector_columns = lanes / form.fold;
  }
}

Contraction::Contraction(const Target& target, const Kernel& kernel, const Section& section,
                         const ContractionSchedule& form)
    : Contraction(target, AssignRoles(section, form.swap), form) {
  bool reads_results = false;
  for (const DotRoles& dot : roles.dots) {
    for (int32_t id : Slice(section, {dot.a.value, dot.b.value})) {
      const Instr& instr = section.body[id];
      reads_results |=
          instr.kind == Instr::Kind::kLoad && kernel.buffers[instr.ref].access != Access::kRead;
    }
  }
  const auto has_scope = [&](Store::Scope scope) {
    return std::ranges::count(section.stores, scope, &Store::scope) > 0;
  };
  const bool columns = has_scope(Store::Scope::kColumn);
  reduces = section.stages.size() > roles.dots.size() || columns || has_scope(Store::Scope::kRow);
  scatters = std::ranges::any_of(section.stores, IsScatter);
  // A tile can hold whole rows, but nothing that other tiles still read.
  can_fuse = !reads_results && !columns && (!scatters || section.stores.size() == 1) &&
             (!reduces || roles.n == ListAxes(section.inner_axes()));
}

bool Contraction::CanReadA(int dot) const {
  const Operand& a = roles.dots[dot].a;
  const Multiply& multiply = multiplies[dot];
  if (a.nested && multiply.group > 1) {
    return a.load->dtype == multiply.a && multiply.fold == 1 && a.along_k &&
           roles.section->extents[roles.dots[dot].k.back()].divisor() % multiply.group == 0;
  }
  if (a.nested) return a.load->dtype == multiply.a;
  return a.is_load && a.load->dtype == multiply.a &&
         (multiply.group == 1 ||
          (a.along_k && roles.Count(roles.dots[dot].k).divisor() % multiply.group == 0));
}

bool Contraction::CanReadB(int dot) const {
  const Operand& b = roles.dots[dot].b;
  return !dot_form && (b.panels || (b.is_load && b.along_lines)) &&
         b.load->dtype == multiplies[dot].b && multiplies[dot].group == 1;
}

bool Contraction::FitsPanels(int columns) const {
  for (int i = 0; i < std::ssize(roles.dots); ++i) {
    if (ReadsPanels(i) && columns % kPanelColumns != 0) return false;
  }
  return true;
}

bool Contraction::CanFold() const {
  return !dot_form && vector_columns >= 2 &&
         std::ranges::all_of(multiplies, [](const Multiply& multiply) {
           return multiply.kind == Multiply::Kind::kPlain;
         });
}

bool Contraction::IsLegal(const ContractionSchedule& s) const {
  const bool has_tile =
      s.across ? CanRunAcross() && s.rows % lanes == 0 && s.rows <= kMostVectorsAcross * lanes
               : s.rows <= 16;
  return has_tile && (s.fold == 1 || CanFold()) && s.depth > 0 && s.depth % 4 == 0 && s.width > 0 &&
         s.width % s.columns == 0 &&
         (dot_form ? s.columns <= 16 : s.columns % vector_columns == 0) && (!s.fused || can_fuse) &&
         !(s.fused && s.split) && FitsPanels(s.columns);
}

}  // namespace crossfuse::cpu
