#!/bin/sh
# Cross-compiles for AArch64 and tests the NEON kernels under qemu-user: against ref, and in a whole tiny model.
# With arguments, it runs backend_test with those instead. arm_libraries.sh must have run.
set -eu
cd "$(dirname "$0")/.."

cmake --log-level=NOTICE -B build-arm -G Ninja --no-warn-unused-cli --toolchain tests/arm.cmake -DRIDGE_WERROR=ON \
    -DRIDGE_CUDA=OFF -DRIDGE_CURL=OFF -DRIDGE_MLX=OFF -DRIDGE_GRAMMAR=OFF
cmake --build build-arm --target backend_test logits_test
cd tests

run() {
    device=$1 test=$2
    shift 2
    RIDGE_TEST_DEVICE=$device qemu-aarch64 -cpu "$cpu" -L ../.cache/arm64 "../build-arm/$test" "$@"
}

# Graviton 2's core lacks i8mm, so plain cpu has to pick neon there, and would fault if that used a newer instruction.
for cpu in neoverse-n1 max,sve=off; do
    device=$([ $cpu = neoverse-n1 ] && echo cpu || echo cpu/i8mm)
    if [ $# = 0 ]; then run "$device" backend_test --small ": parts, bias"; else run "$device" backend_test "$@"; fi
done
[ $# != 0 ] || run cpu logits_test qwen4_exp-odd-mlx
