/* The ABI header is plain C11, and the layouts that plugins rely on do not move. */
#include "crossfuse/xf_plugin.h"

_Static_assert(sizeof(xf_pointer) == 16, "xf_pointer has no size field, so it cannot grow");
_Static_assert(offsetof(xf_host, parallel_for) == 24, "a field of xf_host moved");
_Static_assert(offsetof(xf_launch_args, stream) == 56, "a field of xf_launch_args moved");
_Static_assert(offsetof(xf_plugin, extension) == 136, "a function of xf_plugin moved");
