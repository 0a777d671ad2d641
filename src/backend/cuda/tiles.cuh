/* How a matrix lies on the device: in tiles of 16 outputs by 64 inputs, ordered [tile row][tile column].
 *
 * A tile is its weights in pieces of 512 bytes, 16 for each lane, already in the order of tensor-core operands; then
 * its scales and biases. Lane 4 g + t holds outputs 2 g and 2 g + 1. For product i of the four that cover a tile, it
 * holds the four inputs from 32 (i / 2) + 8 t + 4 (i % 2) on, so it reads activations 16 bytes at a time.
 *
 * A masked code is used as it is: read as bf16, the bit patterns 0 to 255 are that number times 2^-133. Scales and
 * biases are stored times powers of two, such that one fused multiply-add gives two weights, each over CODED_UNIT.
 * Those in f16 would lose three bits that way, so they stay as they are and go through f32, a weight at a time. */
#pragma once

#include <cuda_fp16.h>

#include "backend/cuda/device.cuh"

constexpr int TILE_OUTPUTS = 16, TILE_INPUTS = 64;
constexpr float CODED_UNIT = 0x1p33f;

struct Tiles {
    char *data;
    struct layout layout; /* plain floats are rounded to bf16, whatever it says */
    int outputs, inputs;

    __host__ __device__ int rows() const { return DIV_UP(outputs, TILE_OUTPUTS); }
    __host__ __device__ int columns() const { return DIV_UP(inputs, TILE_INPUTS); }
    __host__ __device__ int row_bytes() const {
        return columns() * (128 * layout.bits + (layout.group ? 4096 / layout.group : 0));
    }
    size_t bytes() const { return (size_t)rows() * row_bytes(); }
};

template <int BITS_, int GROUP_, bool F16_ = false>
struct Format {
    static constexpr bool F16 = F16_;
    static constexpr int BITS = BITS_, GROUP = GROUP_;
    static constexpr int PIECES = BITS / 4, GROUPS = GROUP ? TILE_INPUTS / GROUP : 0;
    static constexpr int FACTORS_AT = PIECES * 512, BYTES = FACTORS_AT + GROUPS * 64;
    static constexpr float UNIT = GROUP ? CODED_UNIT : 1;

    /* What a scale is multiplied by. The odd output of a 4-bit pair lies four bits higher. */
    static __device__ float scale_shift(int odd) { return BITS == 4 && odd ? 0x1p96f : 0x1p100f; }

    /* Two outputs' scales and biases, as a tile holds them. */
    static __device__ uint2 pack_factors(float2 scales, float2 biases) {
        if (!F16)
            return {pack(scales.x * scale_shift(0), scales.y * scale_shift(1)), pack(biases.x / UNIT, biases.y / UNIT)};
        const __half2 pairs[2] = {__float22half2_rn(scales), __float22half2_rn(biases)};
        return {(const unsigned &)pairs[0], (const unsigned &)pairs[1]};
    }

    /* Two masked codes of one of those outputs become weights over UNIT. */
    static __device__ unsigned decode(unsigned codes, uint2 factors, int odd) {
        if (F16) {
            const float scale = (float)((const __half *)&factors.x)[odd] * scale_shift(odd);
            const float bias = (float)((const __half *)&factors.y)[odd] / UNIT;
            return pack(fmaf(unpack(codes).x, scale, bias), fmaf(unpack(codes).y, scale, bias));
        }
        const auto mine = [odd](unsigned pair) {
            return odd ? __high2bfloat162((__nv_bfloat162 &)pair) : __low2bfloat162((__nv_bfloat162 &)pair);
        };
        (__nv_bfloat162 &)codes = __hfma2((__nv_bfloat162 &)codes, mine(factors.x), mine(factors.y));
        return codes;
    }

    /* Where input e of product i lies, in bits from the start of a lane's words. */
    static __device__ int place(int odd, int i, int e) {
        const int within = BITS == 4   ? 4 * odd + 8 * (e / 2)
                           : BITS == 8 ? 32 * odd + 8 * (e / 2)
                                       : 32 * odd + 64 * (e / 2);
        return 8 * BITS * i + within + 16 * (e % 2);
    }

    /* One lane's share of a tile. */
    struct Share {
        unsigned words[BITS];
        uint2 factors[GROUPS ? GROUPS : 1]; /* the two outputs' scales, then their biases */

        __device__ explicit Share(const char *tile, int lane = lane_id()) {
#pragma unroll
            for (int i = 0; i < PIECES; i++) ((uint4 *)words)[i] = ((const uint4 *)tile)[32 * i + lane];
#pragma unroll
            for (int i = 0; i < GROUPS; i++) factors[i] = ((const uint2 *)(tile + FACTORS_AT))[8 * i + lane / 4];
        }

        /* The weights of product i, over UNIT. */
        __device__ Fragment operand(int i) const {
            Fragment a;
#pragma unroll
            for (int j = 0; j < 4; j++) {
                const int odd = j % 2, at = place(odd, i, j / 2 * 2);
                a.r[j] = words[at / 32];
                if constexpr (GROUP != 0)
                    a.r[j] = decode(a.r[j] >> (at & 8) & (((1u << BITS) - 1) * 0x10001 << (at & 4)),
                                    factors[i * GROUPS / 4], odd);
            }
            return a;
        }

        /* Eight real weights of one output: inputs 32 half + 8 t and on. */
        __device__ uint4 weights(int odd, int half) const {
            const Fragment a = operand(2 * half), b = operand(2 * half + 1);
            const auto real = [](unsigned pair) { return pack(unpack(pair).x * UNIT, unpack(pair).y * UNIT); };
            return {real(a.r[odd]), real(a.r[odd + 2]), real(b.r[odd]), real(b.r[odd + 2])};
        }
    };

    static __device__ char *tile(const Tiles &m, int row, int column) {
        return m.data + ((size_t)row * m.columns() + column) * BYTES;
    }
};

template <int BITS, class F>
void with_coded_format(layout coded, F f) {
    if (coded.floats == DTYPE_F16) coded.group == 64 ? f(Format<BITS, 64, true>{}) : f(Format<BITS, 32, true>{});
    else coded.group == 64 ? f(Format<BITS, 64>{}) : f(Format<BITS, 32>{});
}

/* Calls f(Format<...>{}) for a matrix's format. */
template <class F>
void with_format(const Tiles &m, F f) {
    if (m.layout.bits == 16) f(Format<16, 0>{});
    else if (m.layout.bits == 8) with_coded_format<8>(m.layout, f);
    else with_coded_format<4>(m.layout, f);
}

/* Moves matrices to the device through a staging area of bounded size. */
class Uploader {
    const Gpu &gpu;
    size_t room;
    PinnedMemory host;
    DeviceMemory device;

    void stage(const matrix *const *parts, bool alternate, int first, int n);

  public:
    Uploader(const Gpu &gpu, size_t largest_matrix_bytes);

    /* The parts' rows follow one another or, for SwiGLU's two, alternate. */
    void upload(const Tiles &to, const matrix *const *parts, bool alternate);
};

/* Writes the matrix out as plain bf16 [rows() * 16, columns() * 64], padded with zeros. */
void expand(const Gpu &gpu, const Tiles &m, bf16 *out);
