/* The parts of a warp-specialized GEMV, but for its consumers' loop. One block on each SM takes an equal run of tile
 * rows, a band of a few at a time. One warp streams the weights through a ring in shared memory (by TMA on Hopper),
 * starting before the inputs exist; one adds the inputs to each stage; one finds the rows' rms; and the consumers
 * multiply on tensor cores. They load nothing from global memory in their loop: behind the weights, such a load takes
 * over a microsecond.
 *
 * Every variant has the same order of sums. Chain c of CHAINS adds up tile columns c, c + CHAINS and so on, and then
 * the chains are added in pairs.
 *
 * Each band reads all the inputs from L2 again, so more rows get wider bands. Where a block has too few rows, several
 * take the same tile rows, and all but the first to ask find the weights in L2.
 *
 * A kernel is compiled for a variant V, which has
 *
 *     Formats                     as in dequantize.cuh
 *     OCTETS, BAND                the most rows of a block, in eights, and the most tile rows of a band
 *     DEPTH                       the blocks of the inputs that a stage has
 *     WARPS, REGISTERS            its consumers, and the registers of each thread
 *     Exchange                    shared memory for the consumers
 *     consume(at, warp, n_rows)   what a consumer does
 */
#pragma once

#include "backend/cuda/ops/barrier.cuh"
#include "backend/cuda/ops/gemv.cuh"

constexpr int CHAINS = SUPERBLOCK_TILES;
static_assert(Operand::BLOCK == CHAINS * TILE_INPUTS, "a block of the inputs goes with one header of the weights");

enum { WEIGHT_LOADER, INPUT_LOADER, RMS_WARP, HELPERS }; /* the warps after the consumers */
constexpr int MAX_STAGES = 16, TILES_AT = TMA_ALIGNMENT; /* in a stage */

/* Of the next kernel's weights, for each block. It gains 1 to 2%; from 120 KB on it loses. */
constexpr int PREFETCH_BYTES = 48 << 10;

/* From one tile row of a stage to the next. */
template <class V>
__host__ __device__ int band_stride(TileSizes sizes) {
    return ROUND_UP(sizes.bytes(V::DEPTH * CHAINS), TMA_ALIGNMENT);
}

constexpr int INPUT_BYTES = sizeof(bf16) * Operand::PADDED; /* of one row in a block of the inputs */

/* A block's place in the grid: which share of the tile rows it takes, and from which row on. */
DEVICE int share_index() {
    return blockIdx.y;
}

template <class V>
DEVICE int first_row() {
    return V::OCTETS >= 4 ? blockIdx.x * V::OCTETS * OCTET : 0;
}

/* How the blocks from `first_block` on share a matrix's tile rows. */
struct Division {
    int each, extra, first_block, n_blocks;

    static Division of(const Tiles &m, int first_block, int n_blocks) {
        return {m.rows() / n_blocks, m.rows() % n_blocks, first_block, n_blocks};
    }

    template <bool ALL_BLOCKS = true>
    __device__ int begin(int block) const {
        if (!ALL_BLOCKS) block = min(max(block - first_block, 0), n_blocks);
        return block * each + min(block, extra);
    }
};

/* Where results go, in one form for every kind of GEMV: code that runs once is paid for by its length. A result is
 * sum * factor * gain + addend. Whichever of these is not null gets it. */
struct Epilogue {
    Rows<float> wide;
    Operand narrow;      /* times `weights`, or each pair as SwiGLU */
    Rows<float> squares; /* as in DecodeStream */

    Rows<const float> addends;
    const float *weights;
    Gains gains;
    bool swiglu;
    bool gated; /* the addends are not added: their SiLU multiplies the results */
};

inline Epilogue epilogue_of(const GemvPart &p) {
    if (p.gates.first) return {{}, p.swiglu, {}, {p.gates.first, p.gates.stride}, nullptr, {{}, 1}, false, true};
    if (p.swiglu.first) return {{}, p.swiglu, {}, {}, nullptr, {{}, 1}, true};
    const auto &[s, gains, norm] = p.residual;
    if (!s.values.first) return {p.projection, {}, {}, {p.bias, 0}, nullptr, {{}, 1}};
    return {s.values,
            norm ? s.weighted : Operand{},
            norm ? s.squares : Rows<float>{},
            {p.replaces ? nullptr : s.values.first, s.values.stride},
            norm,
            gains.by_row.first ? gains : Gains{{}, 1}};
}

/* A GemvPart as the kernel takes it. */
struct Part {
    Tiles weights;
    Division rows;
    int band;        /* tile rows in a stage */
    int codebook_at; /* in shared memory */
    Epilogue epilogue;
};

/* Shared memory is Shared, any codebooks, and the ring. A stage of the ring has its barriers, a band of tile rows, and
 * the inputs. Each of those starts at a multiple of TMA_ALIGNMENT. */
template <class V>
struct Launch {
    int ring_at, ring_bytes, stage_bytes;
    int inputs_at;    /* in a stage */
    int input_stride; /* from one block of the inputs to the next */
    Operand in;
    const int *n_rows;
    int most_rows;
    Rows<float> squares;
    float epsilon;
    Tiles next;
    Division next_rows;
    int n_parts;
    Part parts[V::Formats::ANY ? LINEAR_MAX_PARTS : 1];
};

template <class V>
struct alignas(TMA_ALIGNMENT) Shared {
    typename V::Exchange exchange;
    float factors[V::OCTETS * OCTET]; /* 1 / rms of each of the block's rows, or 1 */
    uint64_t factors_barrier;

    DEVICE Shared &get() { return dynamic_shared<Shared>(); }
    __device__ MBarrier factors_ready() { return {shared_address(&factors_barrier)}; }
};

/* A warp's place in the ring, by addresses in shared memory. */
template <class V>
struct Cursor {
    const Launch<V> &launch;
    unsigned first, end, stage;
    int round = 0;

    __device__ explicit Cursor(const Launch<V> &launch)
        : launch(launch), first(warp_uniform(shared_address(&Shared<V>::get()) + launch.ring_at)),
          end(warp_uniform(first + launch.ring_bytes)), stage(first) {}

    __device__ MBarrier full() const { return {stage}; }
    __device__ MBarrier empty() const { return {stage + 8}; }
    __device__ void await_room() const {
        if (round) empty().wait(round - 1);
    }
    __device__ void advance() {
        stage += launch.stage_bytes;
        if (stage == end) stage = first, round++;
    }

    /* By a consumer that is done with the stage. */
    __device__ void release() {
        MBarrier::finish_reading();
        __syncwarp();
        if (lane_id() == 0) empty().arrive();
        advance();
    }
};

/* Calls f(part, first, n) for each band of tile rows that falls to this block. */
template <class V, class F>
DEVICE void for_each_band(const Launch<V> &launch, F f) {
    constexpr bool ANY = V::Formats::ANY;
#pragma unroll 1
    for (int i = 0; i < (ANY ? launch.n_parts : 1); i++) {
        const Part &part = launch.parts[i];
        const int end = part.rows.begin<!ANY>(share_index() + 1);
#pragma unroll 1
        for (int first = part.rows.begin<!ANY>(share_index()); first < end; first += part.band)
            f(part, first, min(part.band, end - first));
    }
}

template <class V>
DEVICE void load_weights(Cursor<V> at) {
    for_each_band<V>(at.launch, [&](const Part &part, int first, int n) INLINED {
        const TileSizes sizes = V::Formats::sizes(part.weights);
        const int row_bytes = sizes.bytes(part.weights.columns()), run_bytes = sizes.bytes(V::DEPTH * CHAINS);
        const char *band = part.weights.data + (size_t)first * row_bytes;
#pragma unroll 1
        for (int done = 0; done < row_bytes; done += run_bytes, at.advance()) {
            const int bytes = min(run_bytes, row_bytes - done);
            at.await_room();
#pragma unroll
            for (int i = 0; i < V::BAND; i++)
                if (i < n)
                    at.full().copy(at.stage + TILES_AT + i * band_stride<V>(sizes), band + i * row_bytes + done, bytes);
            at.full().expect(n * bytes);
        }
    });
}

template <class V>
DEVICE void load_inputs(Cursor<V> at) {
    const auto &launch = at.launch;
    const int bytes = min(launch.most_rows - first_row<V>(), V::OCTETS * OCTET) * INPUT_BYTES;
    for_each_band<V>(launch, [&](const Part &part, int, int) {
        const int blocks = DIV_UP((unsigned)part.weights.inputs, Operand::BLOCK);
#pragma unroll 1
        for (int block = 0; block < blocks; block += V::DEPTH, at.advance()) {
            const bf16 *from = launch.in.at(first_row<V>(), block * Operand::BLOCK);
            const int n = min(V::DEPTH, blocks - block);
            at.await_room();
            pdl_wait(); /* as late as can be, with the addresses at hand */
#pragma unroll
            for (int i = 0; i < V::DEPTH; i++)
                if (i < n)
                    at.full().copy(at.stage + launch.inputs_at + i * launch.input_stride,
                                   (const char *)(from + i * launch.in.block_stride), bytes);
            at.full().expect(n * bytes);
        }
    });
}

/* Memory would idle from this kernel's last load until the next one's first. */
DEVICE void prefetch_next(const Tiles &next, const Division &division) {
    const int begin = division.begin(share_index()), rows = min(4, division.begin(share_index() + 1) - begin);
    const int bytes = min(next.row_bytes(), rows == 3 ? PREFETCH_BYTES / 3 : PREFETCH_BYTES >> rows / 2);
    for (int i = 0; i < rows; i++) prefetch(next.row(begin + i), bytes);
}

/* By four neighbouring lanes: 1 / rms of `width` values, from their squares in `columns` fours. */
DEVICE float inverse_rms(const float *squares, int columns, int width, float epsilon) {
    float4 sum = {};
    for (int start = lane_id() % 4; start < columns; start += 40) {
        float4 parts[10] = {}; /* all under way at once */
#pragma unroll
        for (int i = 0; i < 10; i++)
            if (start + 4 * i < columns) parts[i] = ((const float4 *)squares)[start + 4 * i];
#pragma unroll
        for (int i = 0; i < 10; i++) sum = multiply_add(parts[i], 1, sum);
    }
    return rsqrtf(__fdividef(lanes_sum<4>((sum.x + sum.y) + (sum.z + sum.w)), width) + epsilon);
}

/* Four lanes take a row. */
template <class V>
DEVICE void find_factors(const Launch<V> &launch, float *factors) {
    const Tiles &m = launch.parts[0].weights;
#pragma unroll 1
    for (int row = lane_id() / 4; row < V::OCTETS * OCTET; row += OCTET) {
        const float *squares = launch.squares[min(first_row<V>() + row, launch.most_rows - 1)];
        factors[row] = launch.squares.first ? inverse_rms(squares, m.columns(), m.inputs, launch.epsilon) : 1;
    }
}

/* The sum of squares of 16 aligned columns of a row, as tensor cores leave them: two in each lane 4 g + t of one t. */
DEVICE float tile_squares(float2 values) {
    float sum = fmaf(values.x, values.x, values.y * values.y);
    for (int d = 4; d < 32; d *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, d);
    return sum;
}

/* A thread's results in one hyper-connection stream: two neighbouring outputs of two neighbouring rows. What they need
 * from memory is fetched when this is made, before their sums are known. That is also where the consumers wait for the
 * kernels ahead. */
struct Results {
    float2 addends[2] = {}, weights = {1, 1};
    float gains[2] = {1, 1};

    __device__ Results(const Epilogue &to, int row, int end_row, int hc_stream, int output) {
        const int column = hc_stream * to.gains.width + output;
        if (row < end_row && to.weights) weights = *(const float2 *)(to.weights + column);
        pdl_wait();
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (row + i < end_row && to.addends.first) addends[i] = *(const float2 *)(to.addends[row + i] + column);
            if (row + i < end_row) gains[i] = to.gains.of(row + i, hc_stream);
        }
    }

    /* Stores those of the first row, or of the `second`. */
    __device__ void store(const Epilogue &to, bool gated, bool second, bool real, int row, int column, float2 sums,
                          float factor) const {
        const float2 addend = second ? addends[1] : addends[0];
        const float2 y = gated ? float2{silu(addend.x) * (sums.x * factor), silu(addend.y) * (sums.y * factor)}
                               : multiply_add(sums, factor * (second ? gains[1] : gains[0]), addend);
        if (real && to.wide.first) *(float2 *)(to.wide[row] + column) = y;
        if (real && to.narrow.first) {
            bf16 *at = to.narrow.at(row, column >> to.swiglu);
            if (to.swiglu) *at = silu(y.x) * y.y;
            else *(unsigned *)at = pack(y.x * weights.x, y.y * weights.y);
        }
        if (!to.squares.first) return;
        const float squares = tile_squares(y);
        if (real && lane_id() < 4) to.squares[row][column / 16] = squares;
    }
};

/* A warp's share of the epilogue: one octet of rows by one tile row. Its lanes hold the results as WarpSums says. */
template <class V>
struct Finisher {
    int octet_row, end_row; /* it does nothing unless the second is greater */
    int tile_row;

    __device__ int row() const { return octet_row + lane_id() % 4 * 2; }
    __device__ int output() const { return tile_row * TILE_OUTPUTS + lane_id() / 4 * 2; }
    __device__ Results fetch(const Part &part, int hc_stream = 0) const {
        return {part.epilogue, row(), end_row, hc_stream, output()};
    }

    /* `results` are those of the first hyper-connection stream. */
    __device__ void finish(const Part &part, float4 total, Results results) const {
        const Epilogue &to = part.epilogue;
        const int seconds = min(2, end_row - octet_row);
#pragma unroll 1
        for (int hc_stream = 0;;) {
            const bool last = hc_stream + 1 == to.gains.hc_streams;
            const Results next = last ? results : fetch(part, hc_stream + 1);
#pragma unroll 1
            for (int second = 0; second < seconds; second++) {
                const float factor = Shared<V>::get().factors[row() + second - first_row<V>()];
                results.store(to, V::Formats::ANY && to.gated, second, row() + second < end_row, row() + second,
                              hc_stream * to.gains.width + output(),
                              second ? float2{total.y, total.w} : float2{total.x, total.z},
                              V::Formats::unit(part.weights) * factor);
            }
            if (last) return;
            results = next, hc_stream++;
        }
    }
};

/* Adds up the chains, of which `chain(c)` gives each. */
template <class F>
DEVICE float4 add_chains(F chain) {
    const auto add = [](float4 a, float4 b) { return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; };
    return add(add(chain(0), chain(1)), add(chain(2), chain(3)));
}

template <class V>
__global__ __maxnreg__(V::REGISTERS) void gemv_kernel(const __grid_constant__ Launch<V> launch) {
    using RingReady = NamedBarrier<1, V::WARPS + HELPERS>;
    Shared<V> &shared = Shared<V>::get();
    const Cursor<V> start(launch);
    const unsigned warp = warp_uniform(warp_id());
    const int role = warp - V::WARPS;
    if (role == WEIGHT_LOADER) {
        Cursor<V> mine = start;
        mine.stage += lane_id() * launch.stage_bytes;
        if (mine.stage < mine.end) mine.full().init(2 * MBarrier::COPIERS), mine.empty().init(V::WARPS);
        if (lane_id() == 0) shared.factors_ready().init(32);
        __syncwarp();
        RingReady::arrive();
        load_weights(start);
        pdl_trigger();
        if (!first_row<V>()) prefetch_next(launch.next, launch.next_rows);
        return copies_wait_all();
    }
    pdl_trigger(); /* which takes effect once the weights' loader has said so too */
    if (role == INPUT_LOADER) {
        RingReady::wait();
        load_inputs(start);
        return copies_wait_all();
    }
    if (role == RMS_WARP) {
        RingReady::wait();
        pdl_wait();
        find_factors<V>(launch, shared.factors);
        return shared.factors_ready().arrive();
    }
    const int n_rows = launch.n_rows ? *launch.n_rows : launch.most_rows;
#pragma unroll 1
    for (int i = 0; V::Formats::ANY && i < launch.n_parts; i++)
        load_codebook(launch.parts[i].weights, (char *)&shared + launch.parts[i].codebook_at, 32 * V::WARPS);
    __syncwarp();
    RingReady::wait();
    V::consume(start, warp, n_rows);
}

/* A gate and its up share all the blocks. Other parts get blocks of their own: each further block goes to the part
 * whose blocks have the most to read. */
inline void divide_blocks(const Gemv &p, int n_blocks, Part *parts) {
    const bool gated = p.parts[p.n_parts - 1].gates.first;
    int shares[LINEAR_MAX_PARTS];
    std::fill_n(shares, p.n_parts, gated ? n_blocks : 1);
    const auto load = [&](int i) {
        return (size_t)DIV_UP(p.parts[i].weights.rows(), shares[i]) * p.parts[i].weights.row_bytes();
    };
    for (int given = p.n_parts; !gated && given < n_blocks; given++) {
        int busiest = 0;
        for (int i = 1; i < p.n_parts; i++)
            if (load(i) > load(busiest)) busiest = i;
        shares[busiest]++;
    }
    for (int i = 0, first = 0; i < p.n_parts; first += gated ? 0 : shares[i], i++) {
        const Tiles &m = p.parts[i].weights;
        parts[i] = {m, Division::of(m, first, shares[i]), .epilogue = epilogue_of(p.parts[i])};
    }
}

/* The narrowest band that needs no more passes over a block's tile rows than one of `most` does. */
inline int even_band(const Division &rows, int most) {
    const int n = rows.each + (rows.extra > 0);
    return DIV_UP(n, DIV_UP(n, most));
}

/* Lays out shared memory for bands of at most `most_band` tile rows. Returns the bytes to ask for. */
template <class V>
size_t lay_out(const Gpu &gpu, Launch<V> &launch, int most_band) {
    constexpr int MOST_BAND_BYTES = 28 << 10; /* so that the ring has several stages, even of 16-bit weights */
    Part *const parts = launch.parts, *const end = parts + launch.n_parts;
    const auto run_bytes = [](const Part *part) { return band_stride<V>(part->weights.sizes); };
    int band_bytes = 0, widest_band = 0;
    for (Part *part = parts; part < end; part++) {
        /* A gate's results stay with the thread that multiplies them by its up's, so those two have one band. */
        const int widest = end[-1].epilogue.gated ? std::max(run_bytes(parts), run_bytes(end - 1)) : run_bytes(part);
        const int most_bytes = part > parts && !end[-1].epilogue.gated ? std::max(band_bytes, widest) : MOST_BAND_BYTES;
        part->band = even_band(part->rows, std::min(most_band, most_bytes / widest));
        widest_band = std::max(widest_band, part->band);
        band_bytes = std::max(band_bytes, part->band * run_bytes(part));
    }
    launch.ring_at = sizeof(Shared<V>);
    for (Part *part = parts; part < end; launch.ring_at += part++->weights.codebook_bytes)
        part->codebook_at = launch.ring_at;
    launch.inputs_at = TILES_AT + band_bytes;
    launch.input_stride = ROUND_UP(std::min(launch.most_rows, V::OCTETS * OCTET) * INPUT_BYTES, TMA_ALIGNMENT);
    launch.stage_bytes = launch.inputs_at + V::DEPTH * launch.input_stride;
    /* With one octet, a larger ring only puts the first inputs behind a longer queue: the 4B lost 1% at 130 KB, and 4%
     * at 160. With more, inputs fill much of each stage, and the 27B's 16 rows gain 5% from twice the stages. */
    const int wanted = launch.ring_at + (V::OCTETS == 1 ? 4 : 8) * launch.stage_bytes;
    const int room = std::clamp<size_t>(wanted, gpu.one_block_each(), gpu.shared_limit);
    const int stages = std::min(MAX_STAGES, (room - launch.ring_at) / launch.stage_bytes);
    launch.ring_bytes = stages * launch.stage_bytes;
    return stages < 2 && widest_band > 1 ? lay_out<V>(gpu, launch, widest_band - 1) : room;
}

template <class V>
void launch_gemv(const Gpu &gpu, const Gemv &p) {
    const int row_blocks = DIV_UP(p.most_rows, V::OCTETS * OCTET);
    const int shares = std::max(gpu.n_sms / row_blocks, p.n_parts);
    Launch<V> launch = {.in = p.in,
                        .n_rows = p.n_rows,
                        .most_rows = p.most_rows,
                        .squares = p.squares,
                        .epsilon = p.epsilon,
                        .next = p.next,
                        .next_rows = Division::of(p.next, 0, shares),
                        .n_parts = p.n_parts};
    divide_blocks(p, shares, launch.parts);
    const size_t shared = lay_out<V>(gpu, launch, V::BAND);
    gpu.launch_pdl(gemv_kernel<V>, {dim3(row_blocks, shares), 32 * (V::WARPS + HELPERS), shared}, launch);
}
