// Debian's LLVM calls arc4random, which glibc has had only since 2.36. With this in its place, the
// plugin also loads on Ubuntu 22.04.
#include <cstdint>
#include <random>

// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming): the linker's name.
extern "C" uint32_t __wrap_arc4random() { return std::random_device()(); }
