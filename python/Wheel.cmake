# Makes the installed package need only the C and C++ runtimes: it takes along the other shared
# libraries that its binaries load, and the licences of what is linked in.

install(TARGETS crossfuse_python LIBRARY DESTINATION .)

set(libraries lib/crossfuse/libraries)
set(modules "")
macro(crossfuse_bundle_for target folder)
  crossfuse_look_for_libraries(${target} ${folder} ${libraries})
  list(APPEND modules ${target})
endmacro()

crossfuse_bundle_for(crossfuse_python .)
crossfuse_bundle_for(crossfuse_c lib)
if(TARGET crossfuse_cli)
  crossfuse_bundle_for(crossfuse_cli bin)
endif()
file(GLOB plugin_folders "${PROJECT_SOURCE_DIR}/backends/*" "${PROJECT_SOURCE_DIR}/plugins/*")
foreach(plugin_folder IN LISTS plugin_folders)
  cmake_path(GET plugin_folder FILENAME name)
  if(TARGET crossfuse_${name})
    crossfuse_bundle_for(crossfuse_${name} ${CROSSFUSE_PLUGIN_DIR})
  endif()
endforeach()

crossfuse_install_libraries(${libraries} ${modules})

# The kit needs the very release of Abseil that its libraries were built with. Its
# shared libraries are among those above. Debian's static ones cannot go into a plugin.
get_target_property(headers absl::base INTERFACE_INCLUDE_DIRECTORIES)
list(GET headers 0 headers)
install(DIRECTORY "${headers}/absl" DESTINATION lib/crossfuse/abseil)

foreach(package IN ITEMS libabsl-dev libcli11-dev libflatbuffers-dev libsleef-dev libxxhash-dev
                         libzstd-dev llvm-19-dev nlohmann-json3-dev zlib1g-dev)
  install(FILES /usr/share/doc/${package}/copyright DESTINATION licenses RENAME ${package} OPTIONAL)
endforeach()
install(FILES "${nanobind_ROOT}/../LICENSE" DESTINATION licenses RENAME nanobind OPTIONAL)
file(GLOB apache_license "${TVM_FFI_SITE}/apache_tvm_ffi-*.dist-info/licenses/LICENSE")
install(FILES ${apache_license} DESTINATION licenses RENAME dlpack)
