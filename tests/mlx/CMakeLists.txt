# The tests of every back end, on this one. Without a GPU MLX is slow, so only the small checks run.
function(add_mlx_test name device)
  add_test(NAME ${name} COMMAND ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/tests)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT RIDGE_TEST_DEVICE=${device})
endfunction()

add_mlx_test(logits_test_mlx mlx logits_test)
if(APPLE)
  add_mlx_test(backend_test_mlx mlx backend_test)
  add_mlx_test(toy_test_mlx mlx toy_test)
  return()
endif()
add_mlx_test(backend_test_mlx mlx/plain backend_test --small)

add_library(mlx_preload MODULE EXCLUDE_FROM_ALL preload.cc)
target_compile_options(mlx_preload PRIVATE -O0 -UNDEBUG ${c_flags})
target_compile_definitions(mlx_preload PRIVATE COMPILER="${CMAKE_CXX_COMPILER}" ROOT="${PROJECT_SOURCE_DIR}")
target_link_libraries(mlx_preload PRIVATE mlx)
add_dependencies(tests mlx_preload)
