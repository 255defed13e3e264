// Finds, at the sizes of one launch, which axis is contiguous and how wide each access can be.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "simt/limits.h"
#include "simt/schedule.h"
#include "simt/section_facts.h"

namespace crossfuse::simt {

class Vectorizer {
 public:
  // No extent is 0.
  Vectorizer(const SectionFacts& facts, absl::Span<const int64_t> symbols,
             absl::Span<const int32_t> alignments);

  int64_t extent(int axis) const { return extents_[axis]; }
  // The bytes that a site touches.
  double Footprint(int site) const;
  // The distance in elements between the first two positions along an axis. A guide, not a proof.
  int64_t Step(int site, int axis) const;
  // The one of `axes` along which the site takes its shortest steps, or -1 if it does not move.
  int DensestAxis(int site, uint64_t axes) const;
  // The one of `axes` along which the most bytes are dense, or -1 if there are none.
  int BestAxis(uint64_t axes, bool stores_only) const;
  // The lanes that make a full access of the type that carries the most bytes along this axis.
  int PreferredLanes(int axis) const;

  // The site's entry of SectionSchedule::widths, where vectors start at multiples of `lanes`.
  int Width(int site, int axis, int lanes) const;
  // The largest site that rows can be aligned to, or -1.
  int PeelSite(int axis, int lanes) const;
  // As Width, where vectors start at the positions at which `peel_site` is aligned.
  int PeeledWidth(int site, int axis, int lanes, int peel_site) const;

  // Whether the site can be one of SectionSchedule::windowed_sites, and if so without realigning.
  bool CanUseWindow(int site, int axis, int lanes) const;
  bool WindowIsAligned(int site, int axis, int lanes) const;

 private:
  bool Advances(const Site& site, int axis, int stride) const;
  // With the symbols' values put in, and `position` for `axis`.
  Expr Bind(const Expr& e, int axis, const Expr& position) const;
  Expr Bind(const Expr& e) const { return Bind(e, -1, 0); }
  int WidestAccess(const Site& site, int lanes) const;
  bool GuardIsUniform(const Site& site, int axis, int width) const;

  const SectionFacts& facts_;
  absl::Span<const int64_t> symbols_;
  absl::Span<const int32_t> alignments_;
  std::vector<int64_t> extents_;
};

}  // namespace crossfuse::simt
