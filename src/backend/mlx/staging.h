/* Brings arrays that the host writes, and that every step reads, to where the device reads them fastest.
 *
 * The CPU and an Apple GPU read them in place. MLX's CUDA build allocates them in managed memory or, on a system
 * without that, in the host's. There they are written to a few buffers that serve again and again, and copied to the
 * card. */
#pragma once

#include "backend/mlx/arrays.h"

class Staging {
  public:
    /* Returns an array for the host to fill. Once any has been uploaded, the next call takes its memory again. */
    array blank(const mx::Shape &shape, mx::Dtype type);

    /* Returns the array to keep in its place. */
    array upload(const array &filled);

    /* Does both for some floats, and rounds them to `type`. */
    array floats(const float *values, const mx::Shape &shape, mx::Dtype type = mx::float32);

    void release(); /* frees the buffers */

  private:
    std::map<int, array> buffers;
    int used = 0;
};
