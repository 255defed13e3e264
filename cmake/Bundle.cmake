# Making binaries that need only the C and C++ runtimes.

# Once the target is installed in `folder`, it finds its libraries in `libraries`.
function(crossfuse_look_for_libraries target folder libraries)
  cmake_path(RELATIVE_PATH libraries BASE_DIRECTORY "${folder}" OUTPUT_VARIABLE way)
  set_target_properties(${target} PROPERTIES
    INSTALL_RPATH "$ORIGIN/${way}"
    BUILD_WITH_INSTALL_RPATH ON # Else it is padded with empty entries, which mean the working folder.
    INSTALL_RPATH_USE_LINK_PATH OFF)
  # Unlike a RUNPATH, an RPATH also serves the libraries' own dependencies.
  target_link_options(${target} PRIVATE "LINKER:--disable-new-dtags,--as-needed")
endfunction()

# Installs in `libraries` those that the targets load.
function(crossfuse_install_libraries libraries)
  list(TRANSFORM ARGN REPLACE ".+" "\"$<TARGET_FILE:\\0>\"" OUTPUT_VARIABLE files)
  list(JOIN files " " files)
  install(CODE "set(modules ${files})\nset(libraries ${libraries})")
  if(CMAKE_CROSSCOMPILING) # The search asks ldconfig for folders, and would get this machine's.
    set(folder "lib/${CMAKE_LIBRARY_ARCHITECTURE}")
    set(answer "${CMAKE_SYSROOT}/usr/${folder}:\n${CMAKE_SYSROOT}/${folder}:")
    install(CODE "set(CMAKE_LDCONFIG_COMMAND \"${CMAKE_COMMAND}\" -E echo \"${answer}\")")
  endif()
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
endfunction()
