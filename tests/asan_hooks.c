/* Linked into every program of an ASan build, so that vendors' libraries can run in it. */
#include <dlfcn.h>

/* NOLINTBEGIN(bugprone-reserved-identifier) */
#pragma GCC visibility push(default)

void* __interceptor_dlopen(const char* path, int flags);

/* ASan ends a program that asks for RTLD_DEEPBIND, as AMD's runtime and Intel's compiler do. */
void* dlopen(const char* path, int flags) {
  return __interceptor_dlopen(path, flags & ~RTLD_DEEPBIND);
}

/* ocloc loses a small record of each output, even after oclocFreeOutput. */
const char* __lsan_default_suppressions(void) { return "leak:OclocArgHelper::saveOutput"; }

#pragma GCC visibility pop
/* NOLINTEND(bugprone-reserved-identifier) */
