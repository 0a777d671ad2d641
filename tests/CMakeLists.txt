# Each unit/NAME_test.c is one cmocka program. They are built by the target `tests`, and run in this folder.
pkg_check_modules(cmocka IMPORTED_TARGET cmocka)
if(NOT cmocka_FOUND)
  return()
endif()

add_custom_target(tests)
set(check_size --medium)
if(RIDGE_SANITIZE)
  set(check_size --small)
  set(ref_checks snapshots:)
  set(toy_images_test_arguments a_cancelled*) # sanitized, the others take a minute
endif()
set(backend_test_arguments --cpu ${check_size})
set(CMAKE_BUILD_RPATH ${origin}) # for the modules
file(GLOB test_sources CONFIGURE_DEPENDS unit/*_test.c)
if(APPLE) # its linker has no --wrap
  list(FILTER test_sources EXCLUDE REGEX allocation_test)
endif()
if(NOT TARGET ridge-mlx)
  list(FILTER test_sources EXCLUDE REGEX mlx_test)
endif()
foreach(source ${test_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} EXCLUDE_FROM_ALL ${source})
  if(name MATCHES "^(backend|logits)_test$") # these are cross-compiled too, which is quicker without the server
    target_link_libraries(${name} ridge_core PkgConfig::cmocka)
  else()
    target_link_libraries(${name} ridge_server ridge_bench PkgConfig::cmocka)
  endif()
  add_dependencies(tests ${name})
  add_test(NAME ${name} COMMAND ${name} ${${name}_arguments} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()

add_test(NAME backend_test_cuda COMMAND backend_test --cuda)
set_tests_properties(backend_test_cuda PROPERTIES SKIP_RETURN_CODE 77)

# The oracle's own paging, rollback and snapshots, against its plain pass.
add_test(NAME backend_test_ref COMMAND backend_test --small ${ref_checks})
set_tests_properties(backend_test_ref PROPERTIES ENVIRONMENT RIDGE_TEST_DEVICE=ref)

if(TARGET allocation_test)
  target_link_options(allocation_test PRIVATE
    LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=aligned_alloc,--wrap=mmap)
endif()

target_link_libraries(library_test ridge_library)

foreach(name grammar_bench draft_costs dump_logits time_tower mlx_conversion device_error)
  add_executable(${name} EXCLUDE_FROM_ALL bench/${name}.c)
  target_link_libraries(${name} ridge_core)
  add_dependencies(tests ${name})
endforeach()

add_executable(loop_files EXCLUDE_FROM_ALL bench/loop_files.c)
target_link_libraries(loop_files ridge_core)
add_executable(route_cost EXCLUDE_FROM_ALL bench/route_cost.c)
target_link_libraries(route_cost ridge_server)

find_path(SIMDE_INCLUDE simde/x86/avx512/dpbusd.h)
if(SIMDE_INCLUDE AND avx2_flags AND NOT APPLE AND NOT RIDGE_SANITIZE) # sanitized, the simulation takes minutes
  set(simulated_sets unit/simulated_avx512.c unit/simulated_avxvnni.c)
  add_library(simulated_kernels OBJECT EXCLUDE_FROM_ALL ${simulated_sets} unit/simulated_devices.c)
  set_source_files_properties(${simulated_sets} PROPERTIES COMPILE_OPTIONS "${avx2_flags};-O1;-Wno-psabi")
  target_link_options(simulated_kernels INTERFACE LINKER:--wrap=kernels_choose)
  target_link_libraries(backend_test simulated_kernels)
  target_link_libraries(cpu_formats_test simulated_kernels)
endif()

if(TARGET ridge-mlx)
  add_subdirectory(mlx)
endif()

if(avx2_flags AND CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT RIDGE_SANITIZE)
  add_subdirectory(cuda)
endif()
