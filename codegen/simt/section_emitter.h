// Turns one scheduled section into the parts that device kernels are made of.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "simt/code.h"
#include "simt/schedule.h"

namespace crossfuse::simt {

// Code for a range of blocks. It sees its number within that range as `block`, and also `thread`.
struct Part {
  int step = 0;  // It runs after every part of the section with an earlier step has ended.
  int threads = 0;
  int cluster = 1;
  Expr blocks;
  std::string code;
  int64_t shared_bytes = 0;   // Of the array `scratch`.
  Expr dynamic_shared_bytes;  // Of the array `rows`.
};

std::vector<Part> EmitSection(const Kernel& kernel, const Schedule& schedule, int section,
                              const Dialect& dialect, Resources& resources);

}  // namespace crossfuse::simt
