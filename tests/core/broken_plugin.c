/* Plugins whose tables are wrong. FAULT says how. */
#include "crossfuse/xf_plugin.h"

#define EXPORT __attribute__((visibility("default")))

#if FAULT == 1
EXPORT int some_other_symbol;
#else
EXPORT xf_code xf_get_plugin(const xf_host* host, const xf_plugin** plugin, const xf_sink* error) {
  static xf_plugin table = {
      .struct_size = offsetof(xf_plugin, device_count), .kernel_version = 1, .name = "broken"};
  table.version = FAULT == 2 ? host->max_version + 1 : host->max_version;
  *plugin = &table;
  if (FAULT != 4) return XF_OK;
  error->write(error->context, "no licence", 10);
  return XF_UNAVAILABLE;
}
#endif
