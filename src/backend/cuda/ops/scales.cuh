/* The second half of dequantization: where a tile's scales lie, and how a lane turns them into bf16 scales and biases
 * for the pairs of codes.cuh. One fused multiply-add then gives two weights, each divided by CODED_UNIT.
 *
 * Every class here has
 *
 *     sizes(group)                         of the whole tile, codes included, and of the header
 *     scale(half, odd), bias(half, odd)    for one half of the tile and one of the lane's outputs, twice in a pair
 *     pack(...)                            the inverse of the constructor. It returns bits for the codes to carry
 */
#pragma once

#include <cuda_fp16.h>

#include "backend/cuda/ops/codes.cuh"

constexpr float CODED_UNIT = 0x1p33f;

/* What is added to scale * code. */
enum class Bias {
    NONE,
    MIDDLE,   /* minus scale * MIDDLE, which is exact */
    STORED,   /* a number of its own, which is bf16 in the file */
    CENTERED, /* the same, with codes counted from MIDDLE: the bias is then small, and bears being rounded to bf16 */
};

constexpr __host__ __device__ bool is_stored(Bias bias) {
    return bias == Bias::STORED || bias == Bias::CENTERED;
}

DEVICE __nv_bfloat162 duplicate(unsigned pair, int high) {
    return high ? __high2bfloat162(as_pair(pair)) : __low2bfloat162(as_pair(pair));
}

/* For each half of the tile: x has the scales of the lane's two outputs, and y their biases. */
template <class Codes, Bias BIAS_>
struct ScalePairs {
    static constexpr Bias BIAS = BIAS_;

    uint2 pairs[2];

    __device__ __nv_bfloat162 scale(int half, int odd) const { return duplicate(pairs[half].x, odd); }
    __device__ __nv_bfloat162 bias(int half, int odd) const {
        constexpr unsigned MINUS_MIDDLES = 0x80008000 | Codes::MIDDLE | Codes::MIDDLE << (16 + Codes::lift(1));
        return duplicate(is_stored(BIAS) ? pairs[half].y : multiply_pairs(pairs[half].x, MINUS_MIDDLES), odd);
    }
};

/* A float for each group of 32, 64 or 128 inputs, and perhaps a bias. They follow a tile's codes, or for groups of 128
 * lie in the header. A GROUP of 0 is the matrix's own. */
template <class Codes, Bias BIAS, int GROUP>
struct FloatScales : ScalePairs<Codes, BIAS> {
    using Stored = std::conditional_t<is_stored(BIAS), uint2, uint1>;
    static constexpr int GROUP_BYTES = 8 * sizeof(Stored);

    static __host__ __device__ TileSizes sizes(int group) {
        if (GROUP) group = GROUP;
        return {short(Codes::BYTES + (group == 32 ? 2 : group == 64) * GROUP_BYTES),
                short(group == 128 ? 2 * GROUP_BYTES : 0)};
    }

    template <class At>
    DEVICE auto address(const At &at, int half) {
        const int group = GROUP ? GROUP : at.group;
        return (group == 128 ? at.header + at.quarter / 2 * GROUP_BYTES
                             : at.tile + Codes::BYTES + (group == 32) * half * GROUP_BYTES) +
               lane_id() / 4 * sizeof(Stored);
    }

    __device__ FloatScales(const TileAddress &at, const Codes &) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const Stored stored = *(const Stored *)address(at, half);
            this->pairs[half].x = stored.x;
            if constexpr (is_stored(BIAS)) this->pairs[half].y = stored.y;
        }
    }

    DEVICE unsigned pack(const TilePacking &to) {
        for (int half = 0; half < 2 && lane_id() % 4 == 0; half++) {
            const auto scale = [&](int odd) { return to.outputs[odd].float_scales[2 * to.quarter + half]; };
            const auto bias = [&](int odd) {
                const float middle = BIAS == Bias::CENTERED ? Codes::MIDDLE : 0;
                return fmaf(scale(odd), middle, to.outputs[odd].float_biases[2 * to.quarter + half]) / CODED_UNIT;
            };
            Stored stored = {::pack(scale(0) * Codes::SHIFT, scale(1) * Codes::SHIFT / (1 << Codes::lift(1)))};
            if constexpr (is_stored(BIAS)) stored.y = ::pack(bias(0), bias(1));
            *(Stored *)address(to, half) = stored;
        }
        return 0;
    }
};

/* How a superblock keeps the small scale of each group. */
enum class SubScale {
    BYTE,       /* signed. With a bias, an unsigned min follows */
    NIBBLE,     /* unsigned, and so is the min */
    ODD_NIBBLE, /* s, for 2 s + 1 */
    ODD_SPARE,  /* the same, in bits that the codes carry */
    E4M3,       /* NVFP4's. Its d is an f32, since it may be too small for an f16 */
};

/* Two-level scales: d, and perhaps dmin, for each output in the header, times a small scale for each group in the tile.
 * The products are taken in f32. The four lanes that need the same ones each work out a quarter and exchange them. */
template <class Codes, Bias BIAS, int GROUP, SubScale KIND>
struct SuperblockScales {
    static constexpr bool MINS = is_stored(BIAS), ODD = KIND == SubScale::ODD_NIBBLE || KIND == SubScale::ODD_SPARE;
    static constexpr int BITS = KIND == SubScale::BYTE || KIND == SubScale::E4M3 ? 8 : 4;
    static constexpr int SCALES = 32 / GROUP; /* that a lane works out */
    using Bytes = LaneBytes<KIND == SubScale::ODD_SPARE ? 0 : SCALES *(1 + MINS) * BITS / 8>;
    using Header = std::conditional_t<KIND == SubScale::E4M3, float, std::conditional_t<MINS, __half2, __half>>;

    static __host__ __device__ TileSizes sizes(int) {
        return {Codes::BYTES + Bytes::BYTES, TILE_OUTPUTS * sizeof(Header)};
    }

    /* With groups of 16, lane t takes group t of both outputs. With groups of 32, group t / 2 of output t % 2. */
    DEVICE int output_of(int n) { return GROUP == 16 ? n : lane_id() % 2; }

    /* The lane's small scales, and then its mins. Bytes are loaded one by one, which extends their signs for free. */
    DEVICE int field(const TileAddress &at, const Codes &codes, int i) {
        if constexpr (KIND == SubScale::ODD_SPARE) return codes.spare() & 15;
        else if constexpr (BITS == 4) return Bytes::load(at.tile + Codes::BYTES) >> 4 * i & 15;
        else return ((const int8_t *)at.tile)[Codes::BYTES + lane_id() * Bytes::BYTES / 32 + i];
    }

    /* The lane's nth scale, and its centered bias or else the scale again. */
    DEVICE float2 work_out(const TileAddress &at, const Codes &codes, int n) {
        struct alignas(SCALES * sizeof(Header)) Headers {
            Header of[SCALES];
        };
        const Headers headers = ((const Headers *)at.header)[(lane_id() / 4 * 2 + output_of(0)) / SCALES];
        const Header header = headers.of[n];
        const int bits = field(at, codes, n);
        const float small = KIND == SubScale::E4M3 ? __int_as_float(bits << 20 & 0x87f00000) * 0x1p120f
                            : ODD                  ? 2 * bits + 1
                                                   : bits;
        if constexpr (MINS) {
            const float scale = __low2float(header) * small;
            return {scale, fmaf(scale, Codes::MIDDLE, -__high2float(header) * field(at, codes, SCALES + n))};
        } else {
            return {(float)header * small, (float)header * small};
        }
    }

    DEVICE unsigned pack(const TilePacking &to) {
        unsigned bits = 0;
        for (int n = 0; n < SCALES; n++) {
            const UnpackedOutput &output = to.outputs[output_of(n)];
            const int group = (to.quarter * 4 + lane_id() % 4) * 16 / GROUP;
            bits |= (uint8_t)output.scales[group] >> ODD << n * BITS;
            if (MINS) bits |= output.mins[group] << (SCALES + n) * BITS;
        }
        Bytes::store(to.tile + Codes::BYTES, bits);
        if (to.quarter == 0 && lane_id() % 4 < 2) {
            const UnpackedOutput &output = to.outputs[lane_id() % 2];
            Header &header = ((Header *)to.header)[lane_id() / 4 * 2 + lane_id() % 2];
            if constexpr (MINS) header = __floats2half2_rn(output.d, output.dmin);
            else header = output.d;
        }
        return KIND == SubScale::ODD_SPARE ? bits : 0;
    }
};

template <class Codes, Bias BIAS, SubScale KIND>
struct ScalesOf16 : SuperblockScales<Codes, BIAS, 16, KIND>, ScalePairs<Codes, BIAS> {
    __device__ ScalesOf16(const TileAddress &at, const Codes &codes) {
        const float2 even = this->work_out(at, codes, 0), odd = this->work_out(at, codes, 1);
        const unsigned scales =
            multiply_pairs(::pack(even.x, odd.x), constant_pair(Codes::SHIFT, Codes::SHIFT / (1 << Codes::lift(1))));
        const unsigned biases = multiply_pairs(::pack(even.y, odd.y), constant_pair(1 / CODED_UNIT, 1 / CODED_UNIT));
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int owner = 2 * half + lane_id() % 4 / 2;
            this->pairs[half].x = __shfl_sync(ALL_LANES, scales, owner, 4);
            if (is_stored(BIAS)) this->pairs[half].y = __shfl_sync(ALL_LANES, biases, owner, 4);
        }
    }
};

template <class Codes, Bias BIAS_, SubScale KIND>
struct ScalesOf32 : SuperblockScales<Codes, BIAS_, 32, KIND> {
    static constexpr Bias BIAS = BIAS_;

    unsigned pairs[4]; /* a scale and its bias, by 2 * half + odd */

    __device__ ScalesOf32(const TileAddress &at, const Codes &codes) {
        constexpr float TO_BIAS =
            is_stored(BIAS) ? 1 / CODED_UNIT : -Codes::MIDDLE * Codes::SHIFT * 0x1p-33f * 0x1p-100f;
        const float2 mine = this->work_out(at, codes, 0);
        const unsigned shifts = lane_id() % 2 ? constant_pair(Codes::SHIFT / (1 << Codes::lift(1)), TO_BIAS)
                                              : constant_pair(Codes::SHIFT, TO_BIAS);
        const unsigned shifted = multiply_pairs(::pack(mine.x, mine.y), shifts);
#pragma unroll
        for (int owner = 0; owner < 4; owner++) pairs[owner] = __shfl_sync(ALL_LANES, shifted, owner, 4);
    }

    __device__ __nv_bfloat162 scale(int half, int odd) const {
        return duplicate(pairs[2 * half + odd], 0);
    }
    __device__ __nv_bfloat162 bias(int half, int odd) const {
        return duplicate(pairs[2 * half + odd], 1);
    }
};

/* For plain bf16 weights. */
struct NoScales {
    static __host__ __device__ TileSizes sizes(int) { return {IntegerCodes<16>::BYTES, 0}; }

    __device__ NoScales(const TileAddress &, const IntegerCodes<16> &) {}
    DEVICE unsigned pack(const TilePacking &) { return 0; }
};
