/* Lets memory_test.c and soak.c read MLX's count of its memory. */
#include <mlx/memory.h>

/* Returns the most that arrays have taken at once since the last call. */
extern "C" size_t take_peak_memory() {
    const size_t peak = mlx::core::get_peak_memory();
    mlx::core::reset_peak_memory();
    return peak;
}

/* Returns what arrays take now, with the freed buffers that MLX keeps. */
extern "C" size_t held_memory() {
    return mlx::core::get_active_memory() + mlx::core::get_cache_memory();
}
