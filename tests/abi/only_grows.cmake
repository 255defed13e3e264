# Fails unless the header NEW keeps every declaration of the header OLD, except that a struct which
# starts with its size may have more fields at its end.

# Gives the macros and the declarations, with no comments and with @ for each semicolon.
function(read_declarations path result)
  file(READ "${path}" text)
  string(REGEX REPLACE "/\\*([^*]|\\*+[^*/])*\\*+/" "" text "${text}")
  string(REPLACE ";" "@" text "${text}")
  string(REGEX REPLACE "(#[^\n]*)" "\\1@" text "${text}")
  string(REGEX REPLACE "[ \n]+" " " text "${text}")
  string(REGEX MATCHALL "(#define [^@]*|(typedef|enum) [^@{]*({[^}]*}[^@]*)?)@" found "${text}")
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

read_declarations("${OLD}" old)
read_declarations("${NEW}" new)
if(NOT old MATCHES "typedef struct xf_plugin {")
  message(FATAL_ERROR "${OLD} was not understood")
endif()
foreach(declaration IN LISTS old)
  if(declaration MATCHES "struct_size|^enum")
    string(REGEX REPLACE " }.*" "" declaration "${declaration}")
  endif()
  string(FIND "${new}" "${declaration}" position)
  if(position EQUAL -1)
    string(REPLACE "@" ";" declaration "${declaration}")
    message(SEND_ERROR "the ABI has lost or changed: ${declaration}")
  endif()
endforeach()
