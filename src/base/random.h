/* Keyed random numbers: each is a pure function of (key, index), so any thread or device can draw any of them. */
#pragma once

#include "base/common.h"

#define RANDOM_STEP 0x9e3779b97f4a7c15
#define RANDOM_MIX_1 0xbf58476d1ce4e5b9
#define RANDOM_MIX_2 0x94d049bb133111eb

/* SplitMix64's output function. Nest calls to key on more than two numbers. */
PORTABLE uint64_t random_bits(uint64_t key, uint64_t index) {
    uint64_t z = key + (index + 1) * RANDOM_STEP;
    z = (z ^ z >> 30) * RANDOM_MIX_1;
    z = (z ^ z >> 27) * RANDOM_MIX_2;
    return z ^ z >> 31;
}

/* Uniform on (0, 1), never either end. */
PORTABLE float random_uniform(uint64_t key, uint64_t index) {
    return ((float)(uint32_t)(random_bits(key, index) >> 41) + 0.5f) * 0x1p-23f;
}
