# Compiles a file into a target as `const struct str NAME`.
function(embed target name file)
  file(READ ${file} hex HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${hex}")
  set(source ${PROJECT_BINARY_DIR}/embedded/${name}.c)
  file(CONFIGURE OUTPUT ${source} CONTENT "#include \"base/str.h\"
static const unsigned char bytes[] = {${bytes}0};
const struct str ${name} = {(const char *)bytes, sizeof bytes - 1};
")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  target_sources(${target} PRIVATE ${source})
endfunction()
