/* A mixture of experts, after the router's product. A row makes `choices` pairs with experts: the routed ones by rank,
 * then the shared one, which counts as expert n_experts. Pair row * choices + rank has a row of `hidden`. */
#pragma once

#include "backend/cuda/ops/stream.cuh"

constexpr int MOST_EXPERTS = 512;

/* Experts of one shape and format, one after another. The shared expert ends the stack of the routed ones if it is
 * like them, and otherwise has its own. */
struct Stack {
    Tiles gate_up, down; /* the first expert's */
    int first_expert;
    int first_rank, end_rank; /* the choices that fall in it */

    template <class F>
    __device__ const char *tiles(const Tiles &m, int expert, int row) const {
        return F::tile(m, (expert - first_expert) * m.rows() + row, 0);
    }
};

struct Experts {
    int n_experts, choices;
    Rows<float> logits; /* the router's, then the shared gate's */
    Operand in;
    Rows<bf16> hidden;
    Gains gains;
};

struct Choice {
    int expert;
    float weight;
};

/* A whole warp routes one row, and lane r gets its choice of rank r. A logit's last nine bits give way to its expert's
 * number, so each round is one maximum: that of the differences, which wrap around for those already taken. */
DEVICE Choice choose_experts(const Experts &x, int row) {
    unsigned keys[MOST_EXPERTS / 32], last = 0, mine = 0;
#pragma unroll
    for (int i = 0; i < COUNT(keys); i++) {
        const int expert = 32 * i + lane_id();
        keys[i] = expert < x.n_experts ? order_of(__ldcg(x.logits[row] + expert)) | (MOST_EXPERTS - 1) : 0;
        if (expert < x.n_experts) keys[i] -= expert;
    }
    const float shared = __ldcg(x.logits[row] + x.n_experts);
    for (int rank = 0; rank < x.choices - 1; rank++) {
        unsigned nearest = 0;
#pragma unroll
        for (int i = 0; i < COUNT(keys); i++) nearest = max(nearest, keys[i] - last);
        last += __reduce_max_sync(ALL_LANES, nearest);
        if (lane_id() == rank) mine = last;
    }
    const bool routed = lane_id() < x.choices - 1;
    const float logit = score_of(mine | (MOST_EXPERTS - 1)), best = __shfl_sync(ALL_LANES, logit, 0);
    const float mass = routed ? __expf(logit - best) : 0, total = lanes_sum(mass);
    return routed ? Choice{(int)(~mine % MOST_EXPERTS), mass / total} : Choice{x.n_experts, sigmoid(shared)};
}

struct FewExperts : Experts {
    const Pass *pass;
    int most_rows;
    FewStream stream;
    bool normalize; /* `in` is the stream's operand */
    float epsilon;
    const float *norm; /* of the stream's next reader, or null */
    Tiles next;        /* the weights of the product that follows */
};

void experts_generated(const Gpu &gpu, const FewExperts &x, const std::vector<Stack> &stacks);

/* Up to BATCH_ROWS pairs of one expert. */
constexpr int BATCH_ROWS = 64;

struct Batch {
    int expert, first, n;
};

struct ExpertScratch {
    int *counts;        /* [n_experts + 1] of pairs; zero between uses */
    Rows<int> pairs;    /* by expert */
    float *weights;     /* by pair */
    Rows<bf16> results; /* by pair */
    Batch *batches;     /* the shared expert's, then the others', then empty ones */

    static int most_batches(int rows, int n_experts, int choices) {
        return DIV_UP(rows, BATCH_ROWS) + rows * (choices - 1) / BATCH_ROWS + std::min(n_experts, rows * (choices - 1));
    }
};

void experts_prompt(const Gpu &gpu, const Experts &x, const std::vector<Stack> &stacks, int n_rows, Rows<float> stream,
                    const ExpertScratch &scratch);
