# The CUDA back end is a module that backend.c loads at run time.
# nvcc takes seconds to start on each file, so those outside ops/, which only launch kernels, are compiled as one.
file(GLOB host_sources CONFIGURE_DEPENDS *.cu)
file(GLOB op_sources CONFIGURE_DEPENDS ops/*.cu)
list(JOIN host_sources "\"\n#include \"" includes)
file(CONFIGURE OUTPUT host.cu CONTENT "#include \"@includes@\"\n" @ONLY)
add_library(ridge-cuda MODULE ${CMAKE_CURRENT_BINARY_DIR}/host.cu ${op_sources})
set_target_properties(ridge-cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

# Only Hopper has wgmma, and no later card runs code for sm_90a.
file(GLOB hopper_sources CONFIGURE_DEPENDS ops/hopper/*.cu)
add_library(ridge-hopper OBJECT ${hopper_sources})
set_target_properties(ridge-hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_link_libraries(ridge-cuda PRIVATE ridge-hopper)

foreach(target ridge-cuda ridge-hopper)
  set_target_properties(${target} PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
  # No contraction, as in C: each fused multiply-add is written out, so a row rounds alike in every instance of a kernel.
  target_compile_options(${target} PRIVATE --fmad=false -Xcompiler=-Wall,-Wextra,-Wno-unused-parameter,-Wno-missing-field-initializers)
  if(RIDGE_WERROR)
    target_compile_options(${target} PRIVATE --Werror=all-warnings -Xcompiler=-Werror)
  endif()
endforeach()
target_link_options(ridge-cuda PRIVATE LINKER:--as-needed LINKER:--no-undefined LINKER:--exclude-libs,ALL)
target_link_libraries(ridge-cuda PRIVATE ridge_core)
install(TARGETS ridge-cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
