/* An ocloc that was built with Battlemage and without Ponte Vecchio. The real one does its work. */
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

static void* Real(const char* name) { return dlsym(dlopen("libocloc.so", RTLD_NOW), name); }

int oclocInvoke(unsigned count, const char** words, uint32_t sources, void* a, void* b, void* c,
                uint32_t headers, void* d, void* e, void* f, void* g, void* h, void* i, void* j) {
  for (unsigned n = 0; n < count; ++n) {
    if (strcmp(words[n], "pvc") == 0) words[n] = "absent";
    if (strcmp(words[n], "bmg") == 0) words[n] = "pvc";
  }
  __typeof__(&oclocInvoke) const real = Real("oclocInvoke");
  return real(count, words, sources, a, b, c, headers, d, e, f, g, h, i, j);
}

int oclocFreeOutput(void* a, void* b, void* c, void* d) {
  __typeof__(&oclocFreeOutput) const real = Real("oclocFreeOutput");
  return real(a, b, c, d);
}
