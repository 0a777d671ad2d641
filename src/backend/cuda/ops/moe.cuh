/* Mixture of experts (MoE), from the router's logits on: top-k routing, and the experts' SwiGLU MLPs. A row makes
 * `choices` pairs with experts: the routed ones by rank, then any shared one, which counts as expert n_experts. In
 * decode, pair row * choices + rank has a row of `hidden`. */
#pragma once

#include <vector>

#include "backend/cuda/ops/gemm.cuh"
#include "backend/cuda/ops/stream.cuh"

constexpr int MOST_EXPERTS = 512;

/* One of the experts' matrices, say their downs. The routed experts' lie one after another, and the shared expert's may
 * be in another format. Where a stack has only one kind of expert, both name that kind's. */
struct ExpertMatrices {
    Tiles routed, shared; /* `routed` is the first expert's */
    int n_routed;

    __device__ const Tiles &of(int expert) const { return expert < n_routed ? routed : shared; }

    template <class Formats>
    __device__ TileRow row(int expert, int index) const {
        const bool is_routed = expert < n_routed;
        const TileSizes sizes = is_routed ? Formats::sizes(routed) : Formats::sizes(shared);
        if (is_routed) index += expert * routed.rows();
        return {(is_routed ? routed.data : shared.data) + (size_t)index * sizes.bytes(routed.columns()), sizes};
    }

    bool all_default() const { return is_default(routed) && is_default(shared); }
    __host__ __device__ int alignment() const { return MAX(routed.sizes.alignment(), shared.sizes.alignment()); }

    /* The codebooks start a block's dynamic shared memory. */
    __host__ __device__ int codebook_bytes() const { return routed.codebook_bytes + shared.codebook_bytes; }
    __device__ int codebook_at(int expert) const { return expert < n_routed ? 0 : routed.codebook_bytes; }
    template <class Formats>
    __device__ void load_codebooks() const {
        if (!Formats::ANY || !codebook_bytes()) return;
        load_codebook(routed, &dynamic_shared<char>(), blockDim.x);
        load_codebook(shared, &dynamic_shared<char>() + routed.codebook_bytes, blockDim.x);
        __syncthreads();
    }
};

/* The same, with the routed experts in the expert cache. `routed` lies in host memory, and each expert is read at its
 * offset from there, which may lead into a slot on the device. */
struct CachedMatrices : ExpertMatrices {
    const int64_t *offsets; /* by expert */

    template <class Formats>
    __device__ TileRow row(int expert, int index) const {
        const bool is_routed = expert < n_routed;
        const TileRow first = ExpertMatrices::row<Formats>(is_routed ? 0 : expert, index);
        return {(const char *)((intptr_t)first.data + (is_routed ? __ldcg(offsets + expert) : 0)), first.sizes};
    }
};

/* The choices of a row from `first` to just before `end`. */
struct Ranks {
    int first, end;

    __device__ bool has(int rank) const { return rank >= first && rank < end; }
};

/* What a kernel multiplies by. A gate and an up of one format alternate in one matrix. Otherwise the gate's results
 * wait in `hidden` for the up's. */
enum class ExpertPart { GATE_AND_UP, GATE, UP, DOWN };

/* Experts of one width. The shared expert has a stack of its own only if it is wider or narrower than the others. */
struct ExpertStack {
    ExpertMatrices gate, up, down; /* `up` has no data if it alternates with the gate */
    Ranks ranks;
    const int64_t *offsets; /* null, or those of CachedMatrices */

    /* Calls f with one of the three, as ExpertMatrices or CachedMatrices. */
    template <class F>
    void with(const ExpertMatrices &matrices, F f) const {
        offsets ? f(CachedMatrices{matrices, offsets}) : f(matrices);
    }

    /* Calls f(part, matrices) for the one or two that fill `hidden`. */
    template <class F>
    void for_gate_and_up(F f) const {
        with(gate, [&](const auto &m) { f(up.routed.data ? ExpertPart::GATE : ExpertPart::GATE_AND_UP, m); });
        if (up.routed.data) with(up, [&](const auto &m) { f(ExpertPart::UP, m); });
    }
};

struct Moe {
    int n_experts, n_active;
    int choices; /* n_active, plus 1 with a shared expert */
    bool softmax_over_all;
    Rows<float> logits; /* the router's, then the shared gate's */
    Operand in;
    Rows<bf16> hidden;
    Gains gains;
};

struct Choice {
    int expert;
    float weight;
};

/* Top-k routing. A whole warp routes one row, and lane r gets its choice of rank r. A logit's last nine bits give way
 * to its expert's number, so each round is one maximum: that of the differences, which wrap around for those already
 * taken. A lane has FOURS fours of the logits, which is 2 or 4. */
template <bool WEIGH = true, int FOURS = MOST_EXPERTS / 128>
DEVICE Choice choose_experts(const Moe &x, int row) {
    float4 logits[FOURS];
    unsigned keys[FOURS][4], last = 0, mine = 0;
#pragma unroll
    for (int i = 0; i < FOURS; i++)
        logits[i] = __ldcg((const float4 *)x.logits[row] + min(32 * i + lane_id(), x.n_experts / 4));
    const float shared = WEIGH ? __ldcg(x.logits[row] + x.n_experts) : 0;
#pragma unroll
    for (int n = 0; n < 4 * FOURS; n++) {
        const int expert = n / 4 * 128 + 4 * lane_id() + n % 4;
        const unsigned key = (order_of((&logits[n / 4].x)[n % 4]) | (MOST_EXPERTS - 1)) ^ expert;
        keys[n / 4][n % 4] = expert < x.n_experts ? key : 0;
    }
#pragma unroll 1
    for (int rank = 0; rank < x.n_active; rank++) {
        unsigned nearest[FOURS] = {};
#pragma unroll
        for (int n = 0; n < 4 * FOURS; n++)
            nearest[n % FOURS] = max(nearest[n % FOURS], keys[n % FOURS][n / FOURS] - last);
        last +=
            __reduce_max_sync(ALL_LANES, max(max(nearest[0], nearest[1]), max(nearest[FOURS - 2], nearest[FOURS - 1])));
        if (lane_id() == rank) mine = last;
    }
    const bool routed = lane_id() < x.n_active;
    const int expert = routed ? ~mine % MOST_EXPERTS : x.n_experts;
    if (!WEIGH) return {expert};
    const float logit = score_of(mine | (MOST_EXPERTS - 1)), best = __shfl_sync(ALL_LANES, logit, 0);
    const float mass = routed ? __expf(logit - best) : 0;
    float share = x.softmax_over_all ? 0 : mass; /* of the softmax's denominator */
#pragma unroll 1
    for (int i = lane_id(); x.softmax_over_all && i < x.n_experts; i += 32)
        share += __expf(__ldcg(x.logits[row] + i) - best);
    const float total = lanes_sum(share);
    return {expert, routed ? mass / total : sigmoid(shared)};
}

struct DecodeMoe : Moe {
    const Pass *pass;
    int most_rows;
    Rows<float> factors; /* each row's 1 / rms */
    Residual to;
    Tiles next; /* the weights of the GEMV that follows, to prefetch */
};

void moe_decode(const Gpu &gpu, const DecodeMoe &x, const std::vector<ExpertStack> &stacks);

/* In prefill the pairs are sorted by expert, and each expert's start at a multiple of 8. */
struct MoeScratch {
    struct Pair : Choice {
        int place; /* among its expert's */
    };

    int *counts;      /* [n_experts] of pairs; zero between uses */
    int *starts;      /* [n_experts + 1] */
    Rows<int> rows;   /* by expert */
    Pair *pairs;      /* by row and rank */
    RowGroup *groups; /* the shared expert's, then the others', then empty ones */
    Rows<bf16> results;

    static int most_pairs(int rows, int n_experts, int n_active) {
        return ROUND_UP(rows, 8) + rows * n_active + 7 * std::min(n_experts, rows * n_active);
    }
    static int most_groups(int rows, int n_experts, int n_active, int group_rows = FEW_ROWS / 2) {
        return DIV_UP(rows, group_rows) + rows * n_active / group_rows + std::min(n_experts, rows * n_active);
    }
};

/* `x.in` is unused, and `x.hidden` has room for most_pairs(). */
void moe_prefill(const Gpu &gpu, const Moe &x, const std::vector<ExpertStack> &stacks, PackedRows in,
                 Rows<float> stream, const MoeScratch &scratch);
