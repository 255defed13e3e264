#pragma once

#include <cstdint>

namespace crossfuse::cpu {

struct Range {
  int64_t begin = 0, end = 1;
  int64_t size() const { return end - begin; }
};

}  // namespace crossfuse::cpu
