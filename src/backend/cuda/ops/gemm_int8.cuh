/* The GEMM's int8 arithmetic, for GeForce cards, whose tensor cores multiply int8 four times as fast as bf16 with f32
 * sums. Weights keep their codes. Inputs get a scale for each 32, and each group's integer sums are scaled into the
 * f32 results. */
#pragma once

#include "backend/cuda/ops/dequantize.cuh"
#include "backend/cuda/ops/gemm.cuh"

/* Quantized rows lie like PackedRows, with other pieces. Word t of piece 2 half + j has the four codes from input
 * 32 half + 8 t + 4 j on. Then come a float4 with each half's scale and each half's sum of inputs, and one that starts
 * with the sums of each half's last 16. */
enum { SCALES_PIECE = 4, LATE_SUMS_PIECE, INT8_PIECES };

PackedRows quantize_rows(const Gpu &gpu, PackedRows from, int width);

/* An int32 sum that starts from the bits of this is a float, that much larger, and so needs no conversion. A scale's
 * last two bits are zero, so that its product with MAGIC is exact. */
constexpr float MAGIC = 0x1.8p23f;

template <class F>
using CodesOf = decltype(F::Share::codes);

template <class F>
constexpr bool HAS_INTEGER_CODES =
    !F::FLOATS && !std::is_same_v<CodesOf<F>, E2M1Codes> && !std::is_same_v<CodesOf<F>, E4M3Codes>;

template <class Scales>
constexpr bool IN_SIXTEENS = false;
template <class Codes, Bias BIAS, SubScale KIND>
constexpr bool IN_SIXTEENS<ScalesOf16<Codes, BIAS, KIND>> = true;

template <class... Formats>
bool has_integer_codes(FormatList<Formats...>, const Tiles &m) {
    constexpr bool INTEGER[] = {HAS_INTEGER_CODES<Formats>...};
    return INTEGER[m.format];
}

/* One lane's share of a tile. A weight over its format's UNIT is scale * code + bias. */
struct Int8Tile {
    Fragment codes[2];                      /* by half */
    float scales[2][2][2], biases[2][2][2]; /* by half, 16 inputs and output. A group of 32 uses only the first 16's */
    bool in_sixteens, biased;

    template <class F>
    __device__ __forceinline__ void load(const typename F::Share &share) {
        if constexpr (HAS_INTEGER_CODES<F>) {
            using Scales = decltype(share.scales);
            in_sixteens = IN_SIXTEENS<Scales>, biased = is_stored(Scales::BIAS);
#pragma unroll
            for (int n = 0; n < 4; n++) {
                const int half = n / 2, odd = n % 2, middle = CodesOf<F>::MIDDLE << CodesOf<F>::lift(odd);
#pragma unroll
                for (int j = 0; j < 2; j++)
                    codes[half].r[2 * j + odd] = signed_bytes(share.codes.pair(2 * half + j, odd),
                                                              share.codes.pair(2 * half + j, 2 + odd), middle);
                const float scale = (float)share.scales.scale(half, odd).x * 0x1p-133f,
                            bias = share.scales.bias(half, odd).x;
                spread<IN_SIXTEENS<Scales>>(scales[half], odd, scale);
                if (is_stored(Scales::BIAS))
                    spread<IN_SIXTEENS<Scales>>(biases[half], odd,
                                                Scales::BIAS == Bias::STORED ? fmaf(scale, middle, bias) : bias);
            }
        }
    }

  private:
    /* Codes without a middle are a codebook's, as a sign and a size that is never zero. */
    DEVICE unsigned signed_bytes(unsigned first, unsigned second, int middle) {
        const unsigned bytes = permute_bytes(first, second, 0x6420), minus = permute_bytes(first, second, 0xfdb9);
        return middle ? bytes + (128 - middle) * 0x01010101u ^ 0x80808080 : (bytes ^ minus) + (minus & 0x01010101);
    }

    /* A lane knows the scale of its own inputs, and needs those of all that went into its sums. */
    template <bool SIXTEENS>
    DEVICE void spread(float (&to)[2][2], int odd, float mine) {
        to[0][odd] = SIXTEENS ? __shfl_sync(ALL_LANES, mine, 0, 4) : mine;
        if (SIXTEENS) to[1][odd] = __shfl_sync(ALL_LANES, mine, 2, 4);
    }
};

/* Multiplies an octet of a stage's rows. `magic` has MAGIC four times; as a constant, it would be moved into place for
 * every MMA. Groups of 16 take two MMAs, each with half of the inputs zeroed. */
template <bool SIXTEENS, bool BIASED, int BAND, int OCTETS>
DEVICE void multiply_octet(const uint4 *stage, const Int8Tile (&tiles)[BAND], int octet, int4 magic,
                           float (&sums)[BAND][OCTETS][4]) {
    const uint4 *rows = stage + octet * OCTET * PackedRows::PIECES;
    const Fragment inputs =
        load_matrices<false>((const bf16 *)(rows + PackedRows::place(lane_id() % 8, lane_id() / 8)));
    const auto floats = [&](int r, int piece) {
        return (const float4 &)rows[PackedRows::place(lane_id() % 4 * 2 + r, piece)];
    };
    const float4 mine[2] = {floats(0, SCALES_PIECE), floats(1, SCALES_PIECE)};
    const float4 late[2] = {floats(0, LATE_SUMS_PIECE), floats(1, LATE_SUMS_PIECE)};
#pragma unroll
    for (int n = 0; n < 2 * (1 + SIXTEENS); n++) {
        const int half = n % 2, part = n / 2;
        const bool used = !SIXTEENS || lane_id() % 4 / 2 == part;
#pragma unroll
        for (int m = 0; m < BAND; m++) {
            int products[4] = {magic.x, magic.y, magic.z, magic.w};
            mma(products, tiles[m].codes[half], used ? inputs.r[2 * half] : 0, used ? inputs.r[2 * half + 1] : 0);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float scale = (&mine[i % 2].x)[half], all = (&mine[i % 2].z)[half], last = (&late[i % 2].x)[half];
                float &sum = sums[m][octet][i];
                sum = fmaf(fmaf(__int_as_float(products[i]), scale, -MAGIC * scale), tiles[m].scales[half][part][i / 2],
                           sum);
                if (BIASED)
                    sum = fmaf(!SIXTEENS ? all : part ? last : all - last, tiles[m].biases[half][part][i / 2], sum);
            }
        }
    }
}
