#pragma once

#include <map>
#include <string>

namespace crossfuse::cudasim {

// What the simulator takes from a cubin.
struct Cubin {
  // What the real compiler gave a kernel, which its PTX does not show.
  struct Resources {
    int registers = 0;
    int stack_bytes = 0;
  };

  std::string ptx;
  std::map<std::string, Resources> resources;
};

// Reads the cubin at `image`, which must have been compiled with -lineinfo. As in the driver API,
// there is no size: the ELF header is trusted for it.
Cubin ReadCubin(const void* image);

}  // namespace crossfuse::cudasim
