/* Plugins of another age than the host, built on the header of ABI 1.0. They hand the work to the
 * CPU plugin, and pass on only the fields that 1.0 has.
 *
 * OLDER's table ends after its last required function. NEWER's has more than the host knows, and it
 * reads a later kernel description. */
#include <dlfcn.h>
#include <string.h>

#include "crossfuse/xf_plugin.h"

static const xf_plugin* cpu;

#define TRIM(Type)                                                  \
  if (args->struct_size < sizeof(Type)) return XF_INVALID_ARGUMENT; \
  Type known = *args;                                               \
  known.struct_size = sizeof(Type)

static xf_code Select(const xf_select_args* args, const xf_sink* variant, const xf_sink* error) {
  TRIM(xf_select_args);
  return cpu->select(&known, variant, error);
}

static xf_code Compile(const xf_compile_args* args, const xf_sink* error) {
  TRIM(xf_compile_args);
  return cpu->compile(&known, error);
}

static xf_code Load(xf_device* device, const xf_load_args* args, xf_executable** executable,
                    const xf_sink* error) {
  TRIM(xf_load_args);
  return cpu->load(device, &known, executable, error);
}

static xf_code Launch(xf_device* device, xf_executable* executable, const xf_launch_args* args,
                      const xf_sink* error) {
  TRIM(xf_launch_args);
  return cpu->launch(device, executable, &known, error);
}

__attribute__((visibility("default"))) xf_code xf_get_plugin(const xf_host* host,
                                                             const xf_plugin** plugin,
                                                             const xf_sink* error) {
  /* Whatever lies past the fields that both sides know would crash if it were called. */
  static struct {
    xf_plugin table;
    void* later[32];
  } mine;
  if (host->min_version > 1 || host->max_version < 1) return XF_UNSUPPORTED;
  void* library = dlopen(CPU_PLUGIN, RTLD_NOW | RTLD_LOCAL);
  if (library == NULL) return XF_UNAVAILABLE;
  const xf_code code = ((xf_get_plugin_fn)dlsym(library, XF_GET_PLUGIN_SYMBOL))(host, &cpu, error);
  if (code != XF_OK) return code;
  memset(&mine, 0xff, sizeof(mine));
#ifdef OLDER
  memcpy(&mine.table, cpu, offsetof(xf_plugin, extension));
  mine.table.struct_size = offsetof(xf_plugin, extension);
  mine.table.kernel_version = 1;
#else
  mine.table = *cpu;
  mine.table.struct_size = sizeof(mine);
  mine.table.kernel_version = 1000;
  memset(mine.later, 0, sizeof(mine.later) / 2); /* Room for what the host adds, as absent. */
#endif
  mine.table.version = 1;
  mine.table.name = "other";
  mine.table.select = Select;
  mine.table.compile = Compile;
  mine.table.load = Load;
  mine.table.launch = Launch;
  *plugin = &mine.table;
  return XF_OK;
}
