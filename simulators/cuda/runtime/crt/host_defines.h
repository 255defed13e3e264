// NVIDIA's driver_types.h includes a header of this name, which only its compiler's package has.

#pragma once

#define __host__
#define __device__
#define __device_builtin__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define __annotate__(text)
#define CUDARTAPI
