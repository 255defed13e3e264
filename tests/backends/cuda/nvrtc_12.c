/* Stands in for NVRTC 12.8. A cubin is the option that named its architecture. */
#include <nvrtc.h>
#include <stdlib.h>
#include <string.h>

static const int kKnown[] = {50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120};
enum { kCubinBytes = 64 };

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 12;
  *minor = 8;
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult result) { return result ? "an error" : "success"; }

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = sizeof(kKnown) / sizeof(kKnown[0]);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* known) {
  memcpy(known, kKnown, sizeof(kKnown));
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* name,
                               int count, const char* const* headers, const char* const* names) {
  *program = calloc(kCubinBytes, 1);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  free(*program);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  for (int i = 0; i < count; ++i) {
    if (strstr(options[i], "sm_")) strncpy((char*)program, options[i], kCubinBytes - 1);
  }
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
  *size = 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
  *log = 0;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  *size = strlen((char*)program);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
  memcpy(cubin, program, strlen((char*)program));
  return NVRTC_SUCCESS;
}
