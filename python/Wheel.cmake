# Makes the installed package need only the C and C++ runtimes: it takes along the other shared
# libraries that its binaries load, and the licences of what is linked in.

install(TARGETS crossfuse_python LIBRARY DESTINATION .)

set(libraries lib/crossfuse/libraries)
set(modules "")
function(crossfuse_bundle_for target folder)
  cmake_path(RELATIVE_PATH libraries BASE_DIRECTORY "${folder}" OUTPUT_VARIABLE way)
  set_target_properties(${target} PROPERTIES
    INSTALL_RPATH "$ORIGIN/${way}"
    INSTALL_RPATH_USE_LINK_PATH OFF)
  # Unlike a RUNPATH, an RPATH also serves the libraries' own dependencies.
  target_link_options(${target} PRIVATE "LINKER:--disable-new-dtags")
  set(modules "${modules} \"$<TARGET_FILE:${target}>\"" PARENT_SCOPE)
endfunction()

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

install(CODE "set(modules ${modules})\nset(libraries ${libraries})")
install(CODE [[
  file(GET_RUNTIME_DEPENDENCIES MODULES ${modules} RESOLVED_DEPENDENCIES_VAR needed
       PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so")
  set(folder "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/${libraries}")
  file(MAKE_DIRECTORY "${folder}")
  foreach(library IN LISTS needed)
    # A wheel holds no links, so the file itself gets the name that is asked for.
    get_filename_component(name "${library}" NAME)
    file(COPY_FILE "${library}" "${folder}/${name}")
  endforeach()
]])

foreach(package IN ITEMS libabsl-dev libcli11-dev libflatbuffers-dev libsleef-dev libxxhash-dev
                         libzstd-dev llvm-19-dev nlohmann-json3-dev zlib1g-dev)
  install(FILES /usr/share/doc/${package}/copyright DESTINATION licenses RENAME ${package} OPTIONAL)
endforeach()
install(FILES "${nanobind_ROOT}/../LICENSE" DESTINATION licenses RENAME nanobind OPTIONAL)
file(GLOB apache_license "${TVM_FFI_SITE}/apache_tvm_ffi-*.dist-info/licenses/LICENSE")
install(FILES ${apache_license} DESTINATION licenses RENAME dlpack)
