/* Packs rows for a GEMM, perhaps after RMSNorm or GELU, and quantizes them for its int8 arithmetic. */
#include "backend/cuda/ops/encoder_parts.cuh"
#include "backend/cuda/ops/gemm_int8.cuh"

constexpr int THREADS = 256;

/* A block takes a row, and a thread a piece at a time. A piece has four pairs of inputs, of which this is the nth. */
DEVICE int pair_at(int piece, int n) {
    return piece / 4 * 32 + 8 * n + piece % 4 * 2;
}

DEVICE int count_pieces(int width) {
    return ROUND_UP(width, TILE_INPUTS) / 8;
}

/* `pair(n)` is the piece's nth, as bf16. Rows and weights are padded to whole tile columns, with anything. */
template <class F>
DEVICE void store_piece(PackedRows to, int width, int piece, F pair) {
    const auto word = [&](int n) {
        const int input = pair_at(piece, n);
        return pair(n) & (input + 1 < width ? ~0u : input < width ? 0xffff : 0);
    };
    to.column(piece / to.PIECES)[to.place(blockIdx.x, piece % to.PIECES)] = {word(0), word(1), word(2), word(3)};
}

__global__ void pack_plain_rows(Operand from, int width, PackedRows to, enum gelu gelu) {
    pdl_wait();
    pdl_trigger();
    const auto pack_row = [&](auto change) {
#pragma unroll 2
        for (int piece = threadIdx.x; piece < count_pieces(width); piece += THREADS)
            store_piece(to, width, piece,
                        [&](int n) { return change(*(const unsigned *)from.at(blockIdx.x, pair_at(piece, n))); });
    };
    if (!gelu) return pack_row([](unsigned pair) { return pair; });
    pack_row([&](unsigned pair) { return pack(activate(gelu, unpack(pair).x), activate(gelu, unpack(pair).y)); });
}

/* A piece of a row of floats. An odd width is padded with a zero. */
struct FloatPiece {
    float2 pairs[4];

    FloatPiece() = default;
    __device__ FloatPiece(const float *row, int width, int piece) {
#pragma unroll
        for (int n = 0; n < 4; n++)
            pairs[n] = pair_at(piece, n) < width ? *(const float2 *)(row + pair_at(piece, n)) : float2{};
    }

    __device__ float add_squares(float sum) const {
#pragma unroll
        for (const float2 pair : pairs) sum = fmaf(pair.y, pair.y, fmaf(pair.x, pair.x, sum));
        return sum;
    }
};

/* A thread keeps its first pieces in registers while the squares are summed, since L1 is too small to hold the rows of
 * an SM's blocks. */
__global__ void pack_normalized_rows(Rows<float> from, int width, const float *weight, float epsilon, PackedRows to) {
    constexpr int KEPT = 3;
    pdl_wait();
    pdl_trigger();
    const float *x = from[blockIdx.x];
    const int first_other = threadIdx.x + KEPT * THREADS, n_pieces = count_pieces(width);
    FloatPiece kept[KEPT];
    float sum = 0;
#pragma unroll
    for (int i = 0; i < KEPT; i++) kept[i] = {x, width, (int)threadIdx.x + i * THREADS};
#pragma unroll
    for (int i = 0; i < KEPT; i++) sum = kept[i].add_squares(sum);
    for (int piece = first_other; piece < n_pieces; piece += THREADS)
        sum = FloatPiece(x, width, piece).add_squares(sum);

    const float factor = rsqrtf(block_sum(sum) / width + epsilon);
    const auto store = [&](int piece, const FloatPiece &values) {
        const FloatPiece weights(weight, width, piece);
        store_piece(to, width, piece, [&](int n) {
            const float2 value = values.pairs[n];
            return pack(value.x * factor * weights.pairs[n].x, value.y * factor * weights.pairs[n].y);
        });
    };
#pragma unroll
    for (int i = 0, piece = threadIdx.x; i < KEPT; i++, piece += THREADS)
        if (piece < n_pieces) store(piece, kept[i]);
    for (int piece = first_other; piece < n_pieces; piece += THREADS) store(piece, {x, width, piece});
}

/* Rounds two pairs of inputs to steps, and returns their high bytes and their low nibbles. Adding ROUNDER leaves the
 * number of steps in a float's last bits. */
DEVICE uint2 quantize_four(unsigned first_pair, unsigned second_pair, float inverse) {
    constexpr float ROUNDER = 0x1.8p23f;
    const auto steps = [&](float x) { return __float_as_uint(fmaf(x, inverse, ROUNDER)); };
    const auto shorts = [&](float2 pair) { return permute_bytes(steps(pair.x), steps(pair.y), 0x5410); };
    const unsigned first = shorts(unpack(first_pair)), second = shorts(unpack(second_pair));
    return {permute_bytes(first >> 4, second >> 4, 0x6240), permute_bytes(first, second, 0x6240) & LOWER_NIBBLES};
}

/* A thread takes half of a row's tile column. The sums are of the rounded inputs, so that the errors of rounding meet
 * the weights themselves, and not their codes. */
__global__ void quantize_packed_rows(PackedRows rows) {
    const int index = blockIdx.x * THREADS + threadIdx.x, row = min(index / 2, rows.n_rows - 1), half = index % 2;
    const auto other_half = [](auto mine) { return __shfl_xor_sync(ALL_LANES, mine, 1); };
    pdl_wait();
    pdl_trigger();
    uint4 pieces[4];
    unsigned largest = 0; /* as integers, a NaN is the largest */
#pragma unroll
    for (int piece = 0; piece < 4; piece++) {
        pieces[piece] = rows.column(blockIdx.y)[rows.place(row, 4 * half + piece)];
#pragma unroll
        for (int t = 0; t < 4; t++) {
            const unsigned pair = (&pieces[piece].x)[t];
            largest = max(largest, max(pair << 16 & 0x7fff0000, pair & 0x7fff0000));
        }
    }
    const float step = __uint_as_float(max(largest, other_half(largest))) / MOST_STEPS;
    const float inverse = step > 1e-30f ? 1 / step : 0;

    uint4 highs[2], lows = {};
    int sum = 0;
#pragma unroll
    for (int n = 0; n < 8; n++) {
        const int i = n / 4, t = n % 4;
        const uint2 four = quantize_four((&pieces[2 * i].x)[t], (&pieces[2 * i + 1].x)[t], inverse);
        (&highs[i].x)[t] = four.x, (&lows.x)[t] |= four.y << 4 * i;
        sum = __dp4a((int)four.x, 0x10101010, __dp4a((int)four.y, 0x01010101, sum));
    }
    const int other_sum = other_half(sum);
    if (index / 2 != row) return;

    uint4 *const column = rows.quantized + (rows.column(blockIdx.y) - rows.first);
    for (int i = 0; i < 2; i++) column[rows.place(row, 2 * half + i)] = highs[i];
    column[rows.place(row, LOW_PIECES + half)] = lows;
    const RowScale scale = {step * STEP_UNIT, step * (sum + other_sum), {step * sum, step * other_sum}};
    if (half == 0) (RowScale &)column[rows.place(row, SCALE_PIECE)] = scale;
}

PackedRows quantize_rows(const Gpu &gpu, PackedRows from, int width) {
    gpu.launch_pdl(quantize_packed_rows, {dim3(DIV_UP(2 * from.n_rows, THREADS), DIV_UP(width, TILE_INPUTS)), THREADS},
                   from);
    return {from.quantized, from.n_rows};
}

PackedRows pack_rows(const Gpu &gpu, Operand from, int width, PackedRows to, enum gelu gelu) {
    gpu.launch_pdl(pack_plain_rows, {to.n_rows, THREADS}, from, width, to, gelu);
    return to;
}

PackedRows pack_normalized(const Gpu &gpu, Rows<float> from, int width, const float *weight, float epsilon,
                           PackedRows to) {
    gpu.launch_pdl(pack_normalized_rows, {to.n_rows, THREADS}, from, width, weight, epsilon, to);
    return to;
}
