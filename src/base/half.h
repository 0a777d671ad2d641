/* The two 16-bit float formats, as bit patterns. Narrowing rounds to nearest, ties to even. */
#pragma once

#include <string.h>

#include "base/common.h"

PORTABLE float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

PORTABLE uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

PORTABLE float bf16_widen(uint16_t half) {
    return float_of_bits((uint32_t)half << 16);
}

PORTABLE uint16_t bf16_narrow(float value) {
    uint32_t bits = bits_of_float(value);
    return (uint16_t)(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

PORTABLE float f16_widen(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = (uint32_t)(half & 0x7fff) << 13;
    if (rest >= 0x0f800000) return float_of_bits(sign | 0x7f800000 | rest);
    if (rest >= 0x00800000) return float_of_bits(sign | (rest + 0x38000000));
    return float_of_bits(sign | bits_of_float((float)(half & 0x3ff) * 0x1p-24f)); /* exact with denormals flushed too */
}

PORTABLE uint16_t f16_narrow(float value) {
    uint32_t sign = bits_of_float(value) >> 16 & 0x8000, rest = bits_of_float(value) & 0x7fffffff;
    if (rest >= 0x47800000) return (uint16_t)(sign | (rest > 0x7f800000 ? 0x7e00 : 0x7c00));
    if (rest < 0x38800000) /* subnormal: adding 0.5 rounds at the right bit */
        return (uint16_t)(sign | (bits_of_float(float_of_bits(rest) + 0.5f) - 0x3f000000));
    return (uint16_t)(sign | (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13);
}
