find_package(CudaHeaders)
if(NOT CudaHeaders_FOUND)
  crossfuse_leave_out("the CUDA plugin"
    "cuda.h and nvrtc.h were not found; install PyTorch from PyPI or a CUDA toolkit")
  return()
endif()

crossfuse_plugin(cuda
  SOURCES compiler.cc context.cc cublas_lt.cc device.cc dialect.cc driver.cc executable.cc
          matrix_units.cc plugin.cc replay.cc target.cc
  PRIVATE crossfuse_codegen CudaHeaders::headers absl::inlined_vector absl::strings ${CMAKE_DL_LIBS})
crossfuse_identify_build(crossfuse_cuda device_api codegen)

get_filename_component(cuda_root "${CudaHeaders_INCLUDE_DIR}/.." REALPATH)
if(SKBUILD) # A wheel goes to machines where anyone might own that folder.
  set(cuda_root "")
endif()
set_source_files_properties(compiler.cc cublas_lt.cc PROPERTIES
  COMPILE_DEFINITIONS "CROSSFUSE_CUDA_ROOT=\"${cuda_root}\"")
