/* Measures the GPU's memory bandwidth and GEMM throughput. A rate is 0 if the probe's results were wrong. */
#pragma once

#include "backend/cuda/gpu.cuh"

double measure_bandwidth(const Gpu &gpu); /* bytes read a second */
double measure_gemm(const Gpu &gpu);      /* multiplies and adds a second, in bf16 */

int kernels_version(); /* the compute capability that the kernels in use were written for: 80 or 90 */
