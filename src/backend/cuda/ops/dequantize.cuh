/* Dequantization in registers, for every weight format that CUDA runs. A format is a kind of codes (codes.cuh) with a
 * kind of scales (scales.cuh), and takes at most 4% more bytes than it does in a file.
 *
 * A kernel that reads weights is compiled for DefaultFormat, and for AnyFormat, which switches to a matrix's own
 * decoder around the innermost loop. Some are also compiled for WideFormat, a shorter list. All offer
 *
 *     sizes(m), unit(m)    the matrix's TileSizes, and what its sums must be multiplied by
 *     visit(m, f)          calls f with the matrix's Format
 */
#pragma once

#include <tuple>

#include "backend/cuda/ops/scales.cuh"

template <class Codes, class Scales>
struct Format {
    static constexpr bool FLOATS = std::is_same_v<Scales, NoScales>, ANY = false;
    static constexpr float UNIT = FLOATS ? 1 : CODED_UNIT;

    static __host__ __device__ TileSizes sizes(const Tiles &m) { return Scales::sizes(m.group); }
    DEVICE float unit(const Tiles &) { return UNIT; }
    template <class F>
    DEVICE void visit(const Tiles &, F f) {
        f(Format{});
    }

    DEVICE void pack(const TilePacking &to) { Codes::pack(to, Scales::pack(to)); }

    /* One lane's share of a tile. A whole warp makes it. */
    struct Share {
        Codes codes;
        Scales scales;

        __device__ explicit Share(const TileAddress &at) : codes(at), scales(at, codes) {}

        /* Tile `column` of a run of the matrix's tiles. */
        __device__ Share(const Tiles &m, const char *run, int column, const char *codebook)
            : Share(TileAddress::of(run, sizes(m), column, m.group, codebook)) {}

        /* The weights of MMA i, over UNIT. */
        __device__ Fragment operand(int i) const {
            Fragment a;
#pragma unroll
            for (int j = 0; j < 4; j++) a.r[j] = scaled(codes.pair(i, j), i / 2, j % 2);
            return a;
        }

      private:
        __device__ unsigned scaled(unsigned pair, int half, int odd) const {
            if constexpr (FLOATS) {
                return pair;
            } else {
                __nv_bfloat162 values = as_pair(pair);
                if (Scales::BIAS == Bias::NONE) return as_bits(__hmul2(values, scales.scale(half, odd)));
                if (Scales::BIAS == Bias::CENTERED)
                    values = __hsub2(values, as_pair(Codes::MIDDLE * 0x10001u << Codes::lift(odd)));
                return as_bits(__hfma2(values, scales.scale(half, odd), scales.bias(half, odd)));
            }
        }
    };
};

/* A format for plain rows of codes with a float scale for each group. A GROUP of 0 takes any. */
template <coding CODING, class Codes, Bias BIAS, int GROUP = 0>
struct GroupFormat : Format<Codes, FloatScales<Codes, BIAS, GROUP>> {
    static bool runs(const layout &l) {
        return !l.superblock && l.coding == CODING && l.bits == Codes::BITS &&
               (GROUP ? l.group == GROUP : l.group >= 32) && (BIAS != Bias::STORED || l.floats == DTYPE_BF16);
    }
};

template <class Codes, Bias BIAS, int GROUP, SubScale KIND>
using TwoLevelFormat =
    Format<Codes, std::conditional_t<GROUP == 16, ScalesOf16<Codes, BIAS, KIND>, ScalesOf32<Codes, BIAS, KIND>>>;

template <superblock_type TYPE, class Codes, Bias BIAS, int GROUP, SubScale KIND>
struct SuperblockFormat : TwoLevelFormat<Codes, BIAS, GROUP, KIND> {
    static bool runs(const layout &l) { return l.superblock == TYPE; }
};

template <superblock_type TYPE, int GROUP, SubScale KIND>
using CodebookFormat =
    SuperblockFormat<TYPE, CodebookCodes<TYPE>, CodebookCodes<TYPE>::IQ1 ? Bias::MIDDLE : Bias::NONE, GROUP, KIND>;

struct Nvfp4Format : TwoLevelFormat<E2M1Codes, Bias::NONE, 16, SubScale::E4M3> {
    static bool runs(const layout &l) { return !l.superblock && l.coding == CODING_E2M1 && l.group == 16; }
};

struct FloatFormat : Format<IntegerCodes<16>, NoScales> {
    static bool runs(const layout &l) { return !l.superblock && !l.group; }
};

template <int BITS>
using AffineFormat = GroupFormat<CODING_AFFINE, IntegerCodes<BITS>, Bias::CENTERED>;
template <int BITS, int GROUP = 0>
using SymmetricFormat = GroupFormat<CODING_SYMMETRIC, IntegerCodes<BITS>, Bias::MIDDLE, GROUP>;

/* MLX's 4 and 8 bits in groups of 64, which are also what --quant makes. */
using DefaultFormat = GroupFormat<CODING_AFFINE, IntegerCodes<4>, Bias::STORED, 64>;
using Default8Format = GroupFormat<CODING_AFFINE, IntegerCodes<8>, Bias::STORED, 64>;

template <class... Formats>
struct FormatList {
    static constexpr bool ANY = true;

    template <class... More>
    using FollowedBy = FormatList<Formats..., More...>;

    static bool covers(const Tiles &m) { return m.format < sizeof...(Formats); }

    static __host__ __device__ TileSizes sizes(const Tiles &m) { return m.sizes; }
    DEVICE float unit(const Tiles &m) { return m.group ? CODED_UNIT : 1; }

    /* A binary search among the N formats from FIRST on. */
    template <int FIRST = 0, int N = sizeof...(Formats), class F>
    DEVICE void visit(const Tiles &m, F f) {
        if constexpr (N == 1) f(std::tuple_element_t<FIRST, std::tuple<Formats...>>{});
        else if (m.format < FIRST + N / 2) visit<FIRST, N / 2>(m, f);
        else visit<FIRST + N / 2, N - N / 2>(m, f);
    }

    template <class F>
    static bool has(const Tiles &m) {
        constexpr bool SAME[] = {std::is_same_v<F, Formats>...};
        return SAME[m.format];
    }

    /* A matrix of this layout in the first format that runs it, without its data. */
    static Tiles describe(const layout &l, int outputs, int inputs) {
        Tiles m = {.outputs = outputs, .inputs = inputs, .group = (uint8_t)l.group};
        const bool found = ((Formats::runs(l) ? (m.sizes = Formats::sizes(m), true) : (m.format++, false)) || ...);
        assert(found);
        return m;
    }
};

/* The formats of 8 and 16 bits, which take few instructions for each byte. They start AnyFormat's list. */
using WideFormat = FormatList<FloatFormat, Default8Format, SymmetricFormat<8, 32>, AffineFormat<8>, SymmetricFormat<8>>;

/* clang-format off */
using AnyFormat = WideFormat::FollowedBy<
    DefaultFormat,
    AffineFormat<2>, AffineFormat<3>, AffineFormat<4>, AffineFormat<5>, AffineFormat<6>,
    SymmetricFormat<4>, SymmetricFormat<5>,
    GroupFormat<CODING_IQ4,  Iq4Codes,  Bias::MIDDLE, 32>,
    GroupFormat<CODING_E2M1, E2M1Codes, Bias::NONE,   32>,
    GroupFormat<CODING_E4M3, E4M3Codes, Bias::NONE,   32>,
    Nvfp4Format,
    SuperblockFormat<SUPERBLOCK_Q2_K,   IntegerCodes<2>, Bias::CENTERED, 16, SubScale::NIBBLE>,
    SuperblockFormat<SUPERBLOCK_Q3_K,   IntegerCodes<3>, Bias::MIDDLE,   16, SubScale::BYTE>,
    SuperblockFormat<SUPERBLOCK_Q4_K,   IntegerCodes<4>, Bias::CENTERED, 32, SubScale::BYTE>,
    SuperblockFormat<SUPERBLOCK_Q5_K,   IntegerCodes<5>, Bias::CENTERED, 32, SubScale::BYTE>,
    SuperblockFormat<SUPERBLOCK_Q6_K,   IntegerCodes<6>, Bias::MIDDLE,   16, SubScale::BYTE>,
    SuperblockFormat<SUPERBLOCK_IQ4_XS, Iq4Codes,        Bias::MIDDLE,   32, SubScale::BYTE>,
    CodebookFormat<SUPERBLOCK_IQ3_S,   32, SubScale::BYTE>,
    CodebookFormat<SUPERBLOCK_IQ3_XXS, 32, SubScale::ODD_SPARE>,
    CodebookFormat<SUPERBLOCK_IQ2_S,   16, SubScale::ODD_NIBBLE>,
    CodebookFormat<SUPERBLOCK_IQ2_XS,  16, SubScale::ODD_NIBBLE>,
    CodebookFormat<SUPERBLOCK_IQ2_XXS, 32, SubScale::ODD_SPARE>,
    CodebookFormat<SUPERBLOCK_IQ1_M,   16, SubScale::ODD_NIBBLE>,
    CodebookFormat<SUPERBLOCK_IQ1_S,   32, SubScale::ODD_SPARE>>;
/* clang-format on */

inline bool is_default(const Tiles &m) {
    return AnyFormat::has<DefaultFormat>(m);
}

/* Calls f(DefaultFormat{}) or f(AnyFormat{}), for the kernel to launch. */
template <class F>
void with_formats(bool all_default, F f) {
    if (all_default) f(DefaultFormat{});
    else f(AnyFormat{});
}

/* By a whole warp: a lane's real weights of one tile, as bf16. eights[odd][half] has the inputs from 32 half + 8 t on.
 */
template <class Formats>
DEVICE void dequantize_tile(const Tiles &m, int row, int column, uint4 (&eights)[2][2]) {
    Fragment a[4];
    Formats::visit(m, [&](auto format) INLINED {
        const typename decltype(format)::Share share(m, m.row(row), column, m.codebook);
#pragma unroll
        for (int i = 0; i < 4; i++) a[i] = share.operand(i);
    });
    const unsigned unit = constant_pair(Formats::unit(m), Formats::unit(m));
#pragma unroll
    for (int n = 0; n < 4; n++) {
        const auto real = [&](int i, int j) { return multiply_pairs(a[n % 2 * 2 + i].r[n / 2 + j], unit); };
        eights[n / 2][n % 2] = {real(0, 0), real(0, 2), real(1, 0), real(1, 2)};
    }
}

/* An embedding lookup, by a whole warp: lane l gets input `first + l` of an output. `first` is a multiple of 32. */
template <class Formats>
DEVICE float dequantize_inputs(const Tiles &m, int output, int first) {
    uint4 eights[2][2];
    dequantize_tile<Formats>(m, output / TILE_OUTPUTS, first / TILE_INPUTS, eights);
    uint4 eight =
        first % 64 < 32 ? (output % 2 ? eights[1][0] : eights[0][0]) : (output % 2 ? eights[1][1] : eights[0][1]);
    const int lane = lane_id(), owner = output % TILE_OUTPUTS / 2 * 4 + lane / 8;
    const auto take = [&](unsigned pair) { return __shfl_sync(ALL_LANES, pair, owner); };
    eight = {take(eight.x), take(eight.y), take(eight.z), take(eight.w)};
    const float2 pair = unpack(lane & 4 ? (lane & 2 ? eight.w : eight.z) : (lane & 2 ? eight.y : eight.x));
    return lane % 2 ? pair.y : pair.x;
}
