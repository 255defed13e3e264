// Other people's headers that most of our files read. See Precompile.cmake.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

#if !defined(__OPTIMIZE__) && __has_include(<gmock/gmock.h>)  // The tests.
#define GTEST_HAS_PTHREAD 1  // As GoogleTest's CMake package defines it.
#include <gmock/gmock.h>
#endif
