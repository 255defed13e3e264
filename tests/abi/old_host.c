/* A host in plain C, built on the header of ABI 1.0, that runs that release's serialized kernels on
 * one of today's plugins. It also plays a later host.
 *
 * Usage: abi_old_host PLUGIN FIXTURES */
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "crossfuse/xf_plugin.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define CHECK(condition) ((condition) ? (void)0 : Fail(__LINE__, #condition))

typedef struct Text {
  char* data;
  size_t size;
} Text;

static Text message;
static const xf_plugin* plugin;
static xf_device* device;
static Text target;
static const char* fixtures;
static uint32_t growth; /* The bytes of zeros that a later host's structs have at their ends. */

static void Fail(int line, const char* condition) {
  fprintf(stderr, "line %d: %s fails: %s\n", line, condition, message.data ? message.data : "");
  exit(1);
}

static void Append(void* context, const void* data, size_t size) {
  Text* text = context;
  text->data = realloc(text->data, text->size + size + 1);
  if (size > 0) memcpy(text->data + text->size, data, size);
  text->size += size;
  text->data[text->size] = 0;
}

#define SINK(text) (&(xf_sink){&(text), Append})
#define BYTES(text) ((xf_bytes){(text).data, (text).size})
#define ERROR SINK(message)
#define ARGS(Type, ...)                       \
  (&(&(struct {                               \
      Type args;                              \
      char later[64];                         \
    }){{sizeof(Type) + growth, __VA_ARGS__}}) \
        ->args)

static int32_t OneThread(void) { return 1; }
static void Serially(int64_t count, void (*body)(int64_t, int64_t, void*), void* context) {
  body(0, count, context);
}
static void Ignore(const char* text) { (void)text; }

/* The result lasts until the next call. */
static Text ReadFixture(const char* name) {
  static char path[4096], bytes[1 << 16];
  static Text kernel;
  snprintf(path, sizeof(path), "%s/%s.kernel", fixtures, name);
  FILE* file = fopen(path, "rb");
  CHECK(file != NULL);
  kernel.size = 0;
  Append(&kernel, bytes, fread(bytes, 1, sizeof(bytes), file));
  fclose(file);
  return kernel;
}

/* Copies every buffer to the device and back. The result is the first code that is not XF_OK. */
static xf_code Run(Text kernel, const int64_t* symbols, const uint64_t* scalars, size_t count,
                   const xf_bytes* buffers) {
  Text variant = {0}, artifact = {0}, record = {0};
  int32_t alignments[16];
  xf_pointer pointers[16] = {{0}}, workspace = {0};
  for (size_t i = 0; i < count; ++i) alignments[i] = 64;
  xf_code code = plugin->select(
      ARGS(xf_select_args, target.data, BYTES(kernel), symbols, alignments), SINK(variant), ERROR);
  if (code != XF_OK) return code;
  CHECK(!plugin->compile(
      ARGS(xf_compile_args, target.data, BYTES(kernel), BYTES(variant), SINK(artifact)), ERROR));
  xf_executable* executable = NULL;
  CHECK(!plugin->load(device, ARGS(xf_load_args, BYTES(kernel), BYTES(variant), BYTES(artifact)),
                      &executable, ERROR));
  xf_prepare_args* prepared = ARGS(xf_prepare_args, symbols, SINK(record));
  CHECK(!plugin->prepare(device, executable, prepared, ERROR));
  CHECK(!plugin->alloc(device, prepared->workspace_size + 1, &workspace.base, ERROR));
  for (size_t i = 0; i < count; ++i) {
    const xf_pointer here = {(void*)buffers[i].data, 0};
    CHECK(!plugin->alloc(device, buffers[i].size, &pointers[i].base, ERROR));
    CHECK(
        !plugin->copy(device, XF_COPY_TO_DEVICE, pointers[i], here, buffers[i].size, NULL, ERROR));
  }
  code = plugin->launch(device, executable,
                        ARGS(xf_launch_args, BYTES(record), pointers, scalars, workspace), ERROR);
  for (size_t i = 0; i < count; ++i) {
    const xf_pointer here = {(void*)buffers[i].data, 0};
    CHECK(!plugin->copy(device, XF_COPY_TO_HOST, here, pointers[i], buffers[i].size, NULL, ERROR));
  }
  const xf_code waited = plugin->synchronize(device, NULL, ERROR);
  for (size_t i = 0; i < count; ++i) plugin->free(device, pointers[i].base);
  plugin->free(device, workspace.base);
  plugin->unload(device, executable);
  free(variant.data);
  free(artifact.data);
  free(record.data);
  return code != XF_OK ? code : waited;
}

static void ExpectNear(const char* what, const float* got, const double* want, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    if (fabs(got[i] - want[i]) <= 1e-6 * fabs(want[i])) continue;
    fprintf(stderr, "%s[%zu] is %.9g, not %.9g\n", what, i, got[i], want[i]);
    exit(1);
  }
}

#define BUFFER(array) {array, sizeof(array)}
#define EXPECT(array, ...) ExpectNear(#array, array, (double[]){__VA_ARGS__}, COUNT(array))

/* Each element is one op or cast, so it pins their numbers. */
static void Ops(void) {
  int32_t i[] = {13}, j[] = {3};
  float xs[] = {0.625f}, ys[] = {1.75f}, ops[64];
  const xf_bytes buffers[] = {BUFFER(i), BUFFER(j), BUFFER(ys), BUFFER(xs), BUFFER(ops)};
  CHECK(Run(ReadFixture("ops"), NULL, NULL, COUNT(buffers), buffers) == XF_OK);
  const double x = xs[0], y = ys[0];
  EXPECT(ops, -x, x, 0, 1, 0, 1, sqrt(x), 1 / sqrt(x), exp(x), exp2(x), expm1(x), log(x), log2(x),
         log10(x), log1p(x), sin(x), cos(x), tan(x), asin(x), acos(x), atan(x), sinh(x), cosh(x),
         tanh(x), asinh(x), atanh(x), erf(x), erfc(x), lgamma(x), acosh(y), y + x, y - x, y * x,
         y / x, fmod(y, x), pow(y, x), x, y, y, atan2(y, x), hypot(y, x), x * y + x,
         /* and, or, xor, shl, shr, eq, ne, lt, le, not, select, bitcast */
         1, 15, 14, 104, 1, 0, 1, 0, 0, -14, x, x + 13 * 0x1p-24,
         /* 1750.525 in each type, and philox */
         1, -42, 214, 1750, 1750, 1750, 1751, 1752, 1750.525, -268489338);
}

/* Each combiner over the rows of 2 x, and a sum over its columns. */
static void Rows(void) {
  float x[] = {1, 2, 3, 4, 5, -1, 0.5f, 4, 2, 2}, sum[2], m2[2], product[2], least[2], columns[5];
  float below_max[10];
  int64_t argmax[2];
  const xf_bytes buffers[] = {BUFFER(x),       BUFFER(sum),   BUFFER(argmax),  BUFFER(m2),
                              BUFFER(product), BUFFER(least), BUFFER(columns), BUFFER(below_max)};
  CHECK(Run(ReadFixture("rows"), (int64_t[]){2}, (uint64_t[]){0x40000000}, COUNT(buffers),
            buffers) == XF_OK);
  CHECK(argmax[0] == 4 && argmax[1] == 2);
  EXPECT(sum, 30, 15);
  EXPECT(m2, 40, 56);
  EXPECT(product, 3840, -256);
  EXPECT(least, 2, -2);
  EXPECT(columns, 0, 5, 14, 12, 14);
  EXPECT(below_max, -8, -6, -4, -2, 0, -10, -7, 0, -4, -4);
}

/* The running sum of a gather that is padded with sevens. */
static void Index(void) {
  int64_t i[] = {5, 0, 2, 2, 1};
  float x[] = {10, 20, 30, 40, 50, 60}, running[8];
  const xf_bytes buffers[] = {BUFFER(i), BUFFER(x), BUFFER(running)};
  const Text kernel = ReadFixture("index");
  CHECK(Run(kernel, NULL, NULL, COUNT(buffers), buffers) == XF_OK);
  EXPECT(running, 7, 67, 77, 107, 137, 157, 164, 171);
  i[3] = 6;
  CHECK(Run(kernel, NULL, NULL, COUNT(buffers), buffers) == XF_OUT_OF_RANGE);

  /* The version is the first field of the FlatBuffer's root table. */
  char* root = kernel.data + *(uint32_t*)kernel.data;
  uint32_t* version = (uint32_t*)(root + ((uint16_t*)(root - *(int32_t*)root))[2]);
  CHECK(*version == 1);
  *version = 1000;
  CHECK(Run(kernel, NULL, NULL, COUNT(buffers), buffers) == XF_UNSUPPORTED);
}

int main(int argc, char** argv) {
  CHECK(argc == 3);
  fixtures = argv[2];
  void* library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
  CHECK(library != NULL);
  const xf_get_plugin_fn get = (xf_get_plugin_fn)dlsym(library, XF_GET_PLUGIN_SYMBOL);
  CHECK(get != NULL);
  CHECK(get(ARGS(xf_host, 1000, 1001, OneThread, Serially, Ignore), &plugin, ERROR) != XF_OK);
  CHECK(strstr(message.data, "ABI version") != NULL);
  CHECK(!get(ARGS(xf_host, 1, 1, OneThread, Serially, Ignore), &plugin, ERROR));
  CHECK(plugin->version == 1 && plugin->struct_size >= sizeof(xf_plugin));

  int32_t count = 0;
  CHECK(!plugin->device_count(&count, ERROR) && count > 0);
  CHECK(!plugin->device_open(0, &device, ERROR));
  CHECK(!plugin->query(device, XF_QUERY_TARGET, SINK(target), ERROR));
  Ops();
  Rows();
  Index();

  growth = 64;
  CHECK(!get(ARGS(xf_host, 1, 1000, OneThread, Serially, Ignore), &plugin, ERROR));
  CHECK(plugin->version >= 1 && plugin->version < 1000);
  Rows();
  plugin->device_close(device);
  return 0;
}
