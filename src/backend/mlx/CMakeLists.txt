# The MLX back end is a module that backend.c loads at run time.

# Not find_package(): the wheel's package links frameworks by their paths in Xcode, which many Macs lack.
add_library(mlx SHARED IMPORTED GLOBAL)
set_target_properties(mlx PROPERTIES IMPORTED_LOCATION ${RIDGE_MLX_DIR}/mlx/lib/libmlx${CMAKE_SHARED_LIBRARY_SUFFIX}
  INTERFACE_INCLUDE_DIRECTORIES ${RIDGE_MLX_DIR}/mlx/include INTERFACE_COMPILE_FEATURES cxx_std_20)
if(APPLE)
  set_target_properties(mlx PROPERTIES IMPORTED_SONAME @rpath/libmlx.dylib)
endif()

# MLX compiles each kernel when it first runs, from a string.
foreach(name deltanet.metal paged_attention.metal metal_in_cuda.cuh)
  file(READ ${name} kernel)
  file(CONFIGURE OUTPUT ${name}.inc CONTENT "R\"metal(@kernel@)metal\"" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${name})
endforeach()

# MLX's headers are slow to compile and this code only describes graphs, so it is one unit, lightly optimized.
add_library(ridge-mlx MODULE attention.cc backend.cc deltanet.cc dflash.cc encoder.cc kernel_trials.cc kv.cc
  own_kernel.cc paged_attention.cc pass.cc plan.cc runner.cc sample.cc sdpa.cc staging.cc weights.cc)
set_target_properties(ridge-mlx PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 CXX_VISIBILITY_PRESET hidden)
target_compile_options(ridge-mlx PRIVATE -O1 -UNDEBUG ${c_flags})
target_include_directories(ridge-mlx PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_options(ridge-mlx PRIVATE ${export_own_symbols_only})
target_link_libraries(ridge-mlx PRIVATE ridge_core mlx)

# MLX is installed with it, in the wheel's own layout, by which libmlx finds its Metal kernels or its BLAS.
# On Linux it is only for tests, so Debian's package leaves it out.
set_target_properties(ridge-mlx PROPERTIES INSTALL_RPATH ${origin}/ridge/mlx/lib)
install(TARGETS ridge-mlx LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT unpackaged)
install(DIRECTORY ${RIDGE_MLX_DIR}/ DESTINATION ${CMAKE_INSTALL_LIBDIR}/ridge USE_SOURCE_PERMISSIONS COMPONENT unpackaged
  PATTERN include EXCLUDE PATTERN cmake EXCLUDE)
