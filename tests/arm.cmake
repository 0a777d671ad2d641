# A toolchain for testing the Arm kernels on another processor, under qemu-user: scripts/test_arm.sh uses it.
get_filename_component(CMAKE_SYSROOT ${CMAKE_CURRENT_LIST_DIR}/../.cache/arm64 ABSOLUTE)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(ENV{PKG_CONFIG_SYSROOT_DIR} ${CMAKE_SYSROOT})
set(ENV{PKG_CONFIG_LIBDIR} ${CMAKE_SYSROOT}/usr/lib/aarch64-linux-gnu/pkgconfig)

# To save time, only the kernels are optimized, and their loops are not unrolled.
set(CMAKE_BUILD_TYPE None CACHE STRING "")
set_source_files_properties(src/backend/cpu/neon.c src/backend/cpu/i8mm.c src/backend/cpu/portable.c
  PROPERTIES COMPILE_FLAGS "-O1 -DUNROLLED=")
