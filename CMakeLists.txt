cmake_minimum_required(VERSION 3.22)
project(ridge VERSION 0.1.0 LANGUAGES C)

option(RIDGE_CURL "Download models, if libcurl and libcrypto are found" ON)
option(RIDGE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(RIDGE_WERROR "Treat warnings as errors" OFF)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_FLAGS_RELEASE -O3) # without NDEBUG: invariants stay checked

# No contraction: the same bits under any batching need a multiply and an add to round the same way in every loop.
set(c_flags -Wall -Wextra -Wshadow -Wvla -Wno-unused-parameter -ffp-contract=off -fno-math-errno)
if(RIDGE_WERROR)
  list(APPEND c_flags -Werror)
endif()
if(RIDGE_SANITIZE)
  list(APPEND c_flags -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_flags}>")
add_compile_definitions(_GNU_SOURCE RIDGE_VERSION="${PROJECT_VERSION}")
include_directories(src include)

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(core_libraries REQUIRED IMPORTED_TARGET json-c libpcre2-8 libutf8proc)

# Everything but the command line and the CUDA module.
file(GLOB core_sources CONFIGURE_DEPENDS
  src/base/*.c src/text/*.c src/text/jinja/*.c src/weights/*.c src/model/*.c src/engine/*.c src/bench/*.c
  src/weights/hub/cache.c src/weights/hub/snapshot.c
  src/backend/*.c src/backend/ref/*.c src/backend/cpu/*.c src/backend/check/*.c)
add_library(ridge_core STATIC ${core_sources})
target_link_libraries(ridge_core PUBLIC PkgConfig::core_libraries Threads::Threads m ${CMAKE_DL_LIBS})

# Each set of CPU kernels is compiled for its own instructions, and one is picked at run time.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64|AMD64")
  set_source_files_properties(src/backend/cpu/avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(src/backend/cpu/avx512.c PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512vnni")
endif()

if(RIDGE_CURL)
  pkg_check_modules(download_libraries IMPORTED_TARGET libcurl libcrypto)
endif()
if(RIDGE_CURL AND download_libraries_FOUND)
  target_sources(ridge_core PRIVATE
    src/weights/hub/http.c src/weights/hub/listing.c src/weights/hub/download.c src/weights/hub/pull.c)
  target_link_libraries(ridge_core PUBLIC PkgConfig::download_libraries)
  set_source_files_properties(src/weights/hub.c PROPERTIES COMPILE_DEFINITIONS RIDGE_CURL)
endif()

file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.c)
add_executable(ridge ${cli_sources})
target_link_libraries(ridge ridge_core)

enable_testing()
add_subdirectory(tests)
