cmake_minimum_required(VERSION 3.22)
project(ridge VERSION 0.1.0 LANGUAGES C)

option(RIDGE_CUDA "Run on NVIDIA GPUs, if nvcc is found" ON)
option(RIDGE_MLX "Run on Apple GPUs, if MLX is found" ON)
set(RIDGE_MLX_DIR ${PROJECT_SOURCE_DIR}/.cache/mlx CACHE PATH "Where scripts/fetch_mlx.sh put MLX")
option(RIDGE_CURL "Download models, if libcurl is found" ON)
option(RIDGE_EDIT "Edit lines in a chat, if libedit is found" ON)
option(RIDGE_GRAMMAR "Constrain tool calls and JSON to their schemas, if xgrammar is found" ON)
set(RIDGE_XGRAMMAR_DIR ${PROJECT_SOURCE_DIR}/.cache/xgrammar CACHE PATH "Where scripts/setup.sh built xgrammar")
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
set(c_flags -Wall -Wextra -Wshadow -Wvla -Wno-unused-parameter -Wno-missing-field-initializers
  -ffp-contract=off -fno-math-errno)
if(RIDGE_WERROR)
  list(APPEND c_flags -Werror)
endif()
if(RIDGE_SANITIZE)
  list(APPEND c_flags -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_flags}>")
add_compile_definitions(_GNU_SOURCE RIDGE_VERSION="${PROJECT_VERSION}")
include_directories(src include)

# What the two systems' linkers spell differently. Apple's needs no help to hide symbols that were compiled as hidden.
if(APPLE)
  set(origin @loader_path)
else()
  set(origin $ORIGIN)
  set(export_own_symbols_only LINKER:--exclude-libs,ALL)
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(core_libraries REQUIRED IMPORTED_TARGET json-c libpcre2-8 libutf8proc libxxhash libcrypto
  libpng libjpeg libwebp libwebpdemux)
find_package(GIF 5.1 REQUIRED) # giflib has no pkg-config file of its own

# Everything but the server, the command line and the modules.
file(GLOB core_sources CONFIGURE_DEPENDS
  src/base/*.c src/text/*.c src/text/calls/*.c src/text/jinja/*.c src/text/grammar/*.c src/text/schema/*.c
  src/weights/*.c src/weights/gguf/*.c src/model/*.c src/quantize/*.c src/engine/*.c src/engine/cache/*.c src/engine/draft/*.c
  src/image/*.c src/llm/*.c
  src/weights/hub/builds.c src/weights/hub/cache.c src/weights/hub/name.c src/weights/hub/remove.c
  src/weights/hub/snapshot.c
  src/backend/*.c src/backend/ref/*.c src/backend/cpu/*.c src/backend/cuda/*.c src/backend/check/*.c)
add_library(ridge_core STATIC ${core_sources})
target_link_libraries(ridge_core PUBLIC PkgConfig::core_libraries GIF::GIF Threads::Threads m ${CMAKE_DL_LIBS})

# Each set of CPU kernels is compiled for its own instructions, and one is picked at run time.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set_source_files_properties(src/backend/cpu/avx2.c PROPERTIES COMPILE_OPTIONS "${avx2_flags}")
  set_source_files_properties(src/backend/cpu/avx512.c PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512vnni")
  include(CheckCCompilerFlag)
  check_c_compiler_flag(-mavxvnni compiler_has_avxvnni)
  if(compiler_has_avxvnni AND NOT RIDGE_SANITIZE) # it reads memory as the other sets do, and is slow to compile
    set_source_files_properties(src/backend/cpu/avxvnni.c PROPERTIES COMPILE_OPTIONS "${avx2_flags};-mavxvnni")
    set_property(SOURCE src/backend/cpu/avxvnni.c src/backend/cpu/kernels.c PROPERTY COMPILE_DEFINITIONS RIDGE_AVXVNNI)
  endif()
  include(CheckCSourceCompiles)
  check_c_source_compiles([[int main(void) { __asm__("tilerelease"); }]] assembler_has_amx)
  if(assembler_has_amx AND CMAKE_SYSTEM_NAME STREQUAL Linux AND NOT RIDGE_SANITIZE) # slow to compile, too
    set_property(SOURCE src/backend/cpu/avx512.c src/backend/cpu/kernels.c APPEND PROPERTY COMPILE_DEFINITIONS RIDGE_AMX)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(no_spills $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>) # that pass hoists loads until the registers run out
  set_property(SOURCE src/backend/cpu/neon.c PROPERTY COMPILE_OPTIONS -march=armv8.2-a+dotprod ${no_spills})
  set_property(SOURCE src/backend/cpu/i8mm.c PROPERTY COMPILE_OPTIONS -march=armv8.2-a+dotprod+i8mm ${no_spills})
endif()

if(RIDGE_CURL)
  pkg_check_modules(download_libraries IMPORTED_TARGET libcurl)
endif()
if(RIDGE_CURL AND download_libraries_FOUND)
  target_sources(ridge_core PRIVATE
    src/weights/hub/http.c src/weights/hub/listing.c src/weights/hub/download.c src/weights/hub/preview.c
    src/weights/hub/pull.c)
  target_link_libraries(ridge_core PUBLIC PkgConfig::download_libraries)
  set_source_files_properties(src/weights/hub.c PROPERTIES COMPILE_DEFINITIONS RIDGE_CURL)
endif()

if(RIDGE_GRAMMAR AND EXISTS ${RIDGE_XGRAMMAR_DIR}/libxgrammar.a)
  enable_language(CXX)
  add_library(xgrammar STATIC IMPORTED)
  set_target_properties(xgrammar PROPERTIES IMPORTED_LOCATION ${RIDGE_XGRAMMAR_DIR}/libxgrammar.a
    INTERFACE_INCLUDE_DIRECTORIES ${RIDGE_XGRAMMAR_DIR}/include)
  target_sources(ridge_core PRIVATE src/text/grammar/xgrammar/present.cc)
  set_source_files_properties(src/text/grammar/xgrammar/present.cc src/text/grammar/xgrammar/interrupt.cc PROPERTIES
    COMPILE_OPTIONS "-std=c++17;-fvisibility=hidden;${c_flags}")
  target_link_libraries(ridge_core PRIVATE xgrammar)
else()
  target_sources(ridge_core PRIVATE src/text/grammar/xgrammar/absent.c)
endif()

# Benchmarks and their reports.
include(cmake/embed.cmake)
file(GLOB bench_sources CONFIGURE_DEPENDS src/bench/*.c src/bench/suite/*.c src/bench/speed/*.c
  src/report/*.c src/report/*/*.c)
add_library(ridge_bench STATIC ${bench_sources} src/bench/target/local.c src/bench/target/events.c)
if(TARGET PkgConfig::download_libraries)
  target_sources(ridge_bench PRIVATE src/bench/target/client.c src/bench/target/remote.c)
else()
  target_sources(ridge_bench PRIVATE src/bench/target/no_remote.c)
endif()
embed(ridge_bench corpus ${PROJECT_SOURCE_DIR}/data/bench_corpus.txt)
embed(ridge_bench page_style ${PROJECT_SOURCE_DIR}/src/report/write/style.css)
set(commit_header ${PROJECT_BINARY_DIR}/generated/commit.h)
add_custom_target(commit BYPRODUCTS ${commit_header} COMMENT "Noting the commit" COMMAND ${CMAKE_COMMAND}
  -DSOURCE=${PROJECT_SOURCE_DIR} -DOUTPUT=${commit_header} -P ${PROJECT_SOURCE_DIR}/cmake/commit.cmake)
add_dependencies(ridge_bench commit)
target_include_directories(ridge_bench PRIVATE ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(ridge_bench PUBLIC ridge_core)

# The server is apart, so that libridge does not need libevent.
pkg_check_modules(libevent REQUIRED IMPORTED_TARGET libevent_core>=2.1 libevent_extra)
file(GLOB server_sources CONFIGURE_DEPENDS src/server/*.c src/server/*/*.c)
add_library(ridge_server STATIC ${server_sources})
if(TARGET xgrammar)
  target_sources(ridge_server PRIVATE src/text/grammar/xgrammar/interrupt.cc)
endif()
file(GLOB web_files CONFIGURE_DEPENDS src/server/dashboard/web/*)
foreach(file ${web_files})
  get_filename_component(name ${file} NAME)
  string(MAKE_C_IDENTIFIER web_${name} name)
  embed(ridge_server ${name} ${file})
endforeach()
target_link_libraries(ridge_server PUBLIC ridge_core PkgConfig::libevent)

file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.c)
add_executable(ridge ${cli_sources})
target_link_libraries(ridge ridge_server ridge_bench)
if(RIDGE_EDIT)
  pkg_check_modules(libedit IMPORTED_TARGET libedit)
endif()
if(RIDGE_EDIT AND libedit_FOUND)
  target_link_libraries(ridge PkgConfig::libedit)
  set_source_files_properties(src/cli/editor.c PROPERTIES COMPILE_DEFINITIONS RIDGE_EDIT)
endif()

# Sanitizers make the SIMD kernels some twenty times as slow, which the server's tests cannot afford. So the program
# gets a plain copy, which the linker takes before the library's. The unit tests run the sanitized ones.
if(RIDGE_SANITIZE)
  add_library(plain_kernels OBJECT
    src/backend/cpu/avx2.c src/backend/cpu/avx512.c src/backend/cpu/neon.c src/backend/cpu/i8mm.c)
  target_compile_options(plain_kernels PRIVATE -fno-sanitize=all)
  target_link_libraries(ridge plain_kernels)
endif()

# What `ridge doctor` says of this build.
string(JOIN " " build_options $<CONFIG> cuda=$<TARGET_EXISTS:ridge-cuda> mlx=$<TARGET_EXISTS:ridge-mlx>
  curl=$<TARGET_EXISTS:PkgConfig::download_libraries>
  edit=$<TARGET_EXISTS:PkgConfig::libedit> grammar=$<TARGET_EXISTS:xgrammar> sanitize=$<BOOL:${RIDGE_SANITIZE}>)
set_property(SOURCE src/cli/doctor.c PROPERTY COMPILE_DEFINITIONS
  "RIDGE_COMPILER=\"${CMAKE_C_COMPILER_ID} ${CMAKE_C_COMPILER_VERSION}\"" "RIDGE_OPTIONS=\"${build_options}\"")

add_library(ridge_library SHARED src/library/ridge.c)
target_link_libraries(ridge_library PRIVATE ridge_core)
target_link_options(ridge_library PRIVATE ${export_own_symbols_only})
set_target_properties(ridge_library PROPERTIES OUTPUT_NAME ridge VERSION ${PROJECT_VERSION} SOVERSION 0)

# Modules are found at run time beside libridge: in the build folder, or in the installed library folder. Every
# installed path is relative, so the prefix may be chosen while installing, or moved later.
include(GNUInstallDirs)
file(RELATIVE_PATH lib_from_bin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
set_target_properties(ridge PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "${origin};${origin}/${lib_from_bin}")
set_target_properties(ridge_library PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH ${origin})
configure_file(src/library/ridge.pc.in ridge.pc @ONLY)
install(TARGETS ridge ridge_library)
install(FILES include/ridge.h TYPE INCLUDE)
install(FILES ${PROJECT_BINARY_DIR}/ridge.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(RIDGE_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(RIDGE_CUDA AND CMAKE_CUDA_COMPILER)
  # Asked first, since enable_language() is fatal with an nvcc that does not know these architectures.
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_version)
  string(REGEX REPLACE ".*release ([0-9.]+).*" "\\1" nvcc_version "${nvcc_version}")
  if(nvcc_version VERSION_LESS 12.4)
    message(WARNING "Going on without CUDA: it needs a toolkit of 12.4 or later, and ${CMAKE_CUDA_COMPILER} is "
      "${nvcc_version}. Put a newer nvcc first on the PATH, and run `make clean`.")
  else()
    set(architectures 80-real 90)
    if(nvcc_version VERSION_GREATER_EQUAL 12.8)
      list(APPEND architectures 120-real) # RTX 50 and RTX PRO; DGX Spark's sm_121 runs it too
    endif()
    set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "Other GPUs compile the PTX for 90 when they first run it")
    set(CMAKE_CUDA_FLAGS_RELEASE -O2)
    enable_language(CUDA)
    find_package(CUDAToolkit REQUIRED)
    add_subdirectory(src/backend/cuda)
  endif()
endif()

if(RIDGE_MLX AND EXISTS ${RIDGE_MLX_DIR}/mlx/include)
  enable_language(CXX)
  add_subdirectory(src/backend/mlx)
endif()

add_subdirectory(packaging)

enable_testing()
add_subdirectory(tests)
