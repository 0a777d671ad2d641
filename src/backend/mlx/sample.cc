/* Sampling as MLX's ops: penalties, grammar masks, top-k, top-p, min-p and Gumbel-max. */
#include "backend/mlx/sample.h"

static array dropped(const array &x) {
    return like(x, -INFINITY);
}

static array biased(const array &logits, const sampling &how) {
    std::vector<float> biases(logits.shape(1));
    for (const logit_bias *b = how.biases; b < how.biases + how.n_biases; b++)
        if (b->token < logits.shape(1)) biases[b->token] = b->bias;
    return logits + array(biases.begin(), {logits.shape(1)});
}

/* Returns how often each row has met each token, in its reply or in its whole sequence: the shape of `logits`. A token
 * is counted in the first row that has met it, and a sequence's rows are then summed up. Tokens that cannot be sampled
 * go to a spare column. */
static array occurrences(const array &logits, Draws draws, bool in_reply) {
    const int n_draws = draws.size(), rows = logits.shape(0) / n_draws, n_tokens = logits.shape(1),
              width = n_tokens + 1;
    std::vector<uint32_t> known_cells, row_starts; /* the second, for the tokens that are on the device */
    Arrays recent;
    for (int i = 0; i < n_draws; i++) {
        const Draw &draw = draws[i];
        const int from = in_reply ? draw.how.reply_start : 0, end = draw.n_earlier + draw.recent.size();
        for (int pos = from; pos < end; pos++) {
            const int start = (i * rows + MAX(0, pos - (end - rows))) * width;
            if (pos < draw.n_earlier) known_cells.push_back(start + MIN(draw.earlier[pos], n_tokens));
            else row_starts.push_back(start);
        }
        if (from < end) recent.push_back(last_rows(draw.recent, end - MAX(from, draw.n_earlier)));
    }
    if (recent.empty()) return mx::zeros(logits.shape());
    array cells = array(row_starts.begin(), {(int)row_starts.size()}) +
                  mx::minimum(mx::concatenate(recent), array(n_tokens, mx::uint32));
    if (!known_cells.empty()) cells = mx::concatenate({array(known_cells.begin(), {(int)known_cells.size()}), cells});
    const array counts = mx::scatter_add_axis(mx::zeros({logits.shape(0) * width}), cells, array(1.0f), 0);
    array by_row = mx::reshape(counts, {n_draws, rows, width});
    if (rows > 1) by_row = mx::cumsum(by_row, 1);
    return cut(mx::flatten(by_row, 0, 1), 1, 0, n_tokens);
}

static array penalized(array logits, Draws draws) {
    const sampling &how = draws[0].how;
    if (how.repetition_penalty != 1) {
        const array repeated =
            mx::where(logits > 0.0f, logits / how.repetition_penalty, logits * how.repetition_penalty);
        logits = mx::where(occurrences(logits, draws, false) > 0.0f, repeated, logits);
    }
    if (how.presence_penalty == 0 && how.frequency_penalty == 0) return logits;
    const array counts = occurrences(logits, draws, true);
    return mx::where(counts > 0.0f, logits - (how.presence_penalty + how.frequency_penalty * counts), logits);
}

static array unpacked(const uint32_t *masks, int rows, int n_tokens) {
    const array words(masks, {rows, DIV_UP(n_tokens, 32), 1});
    const array bits = (words >> mx::arange(32, mx::uint32)) & array(1u);
    return mx::astype(cut(mx::reshape(bits, {rows, -1}), 1, 0, n_tokens), mx::bool_);
}

namespace {
/* Some blocks of each row's scores. */
struct Shortlist {
    array scores;  /* [rows, blocks * width] */
    array columns; /* where those come from. A column past the row's end has minus infinity */
};
} // namespace

/* On Metal topk() sorts the whole row. Its k highest scores lie in the k blocks with the highest maxima, so it is
 * enough to sort the maxima, and then those blocks. */
static Shortlist shortlist(const array &scores, int k) {
    constexpr int ONE_SORT = 2048; /* the most that Metal sorts in one kernel */
    const int rows = scores.shape(0), n = scores.shape(1), width = MAX(DIV_UP(n, ONE_SORT), 4),
              n_blocks = DIV_UP(n, width);
    if (k > n_blocks / 2) return {scores, mx::broadcast_to(mx::arange(n, mx::uint32), scores.shape())};
    const array padded =
        mx::pad(scores, std::vector<std::pair<int, int>>{{0, 0}, {0, n_blocks * width - n}}, dropped(scores));
    const array blocks = mx::reshape(padded, {rows, n_blocks, width});
    const array best = cut(mx::argsort(mx::max(blocks, 2, true), 1), 1, n_blocks - k, k);
    return {mx::flatten(mx::take_along_axis(blocks, best, 1), 1, 2),
            mx::flatten(best * like(best, width) + mx::arange(width, mx::uint32), 1, 2)};
}

/* Returns each row's k highest scores, in any order. */
static array highest(const array &scores, int k) {
    return mx::topk(shortlist(scores, k).scores, k, 1);
}

/* Returns the lowest score that top_k, top_p and min_p leave in each row: [rows, 1]. Ties at the k-th score are not
 * among the sorted ones, but count in the total. */
static array least_score(const array &scores, const sampling &how) {
    const bool narrows = how.top_k && how.top_k < scores.shape(1);
    const array best = mx::max(scores, 1, true), leaders = narrows ? highest(scores, how.top_k) : scores;
    array least = narrows ? mx::min(leaders, 1, true) : dropped(scores);
    if (how.top_p < 1) {
        const array total = mx::sum(mx::where(scores >= least, mx::exp(scores - best), array(0.0f)), 1, true);
        const array sorted = -mx::sort(-leaders, 1);
        const array before = mx::cumsum(mx::exp(sorted - best), 1, /* reverse */ false, /* inclusive */ false);
        least = mx::min(mx::where(before < how.top_p * total, sorted, best), 1, true);
    }
    return how.min_p > 0 ? mx::maximum(least, best + logf(how.min_p)) : least;
}

/* Adds sampling_noise() to the scores that stay. random_bits()'s constants are inputs, since MLX would write them into
 * a compiled kernel as signed literals. */
static Arrays with_noise(const Arrays &x) {
    const array &scores = x[0], &least = x[1], &keys = x[2], &counters = x[3];
    const auto shifted = [](const array &z, int bits) { return z >> array(bits, mx::uint64); };
    array z = keys + mx::astype(counters, mx::uint64) * x[4];
    z = (z ^ shifted(z, 30)) * x[5];
    z = (z ^ shifted(z, 27)) * x[6];
    const array uniform = (mx::astype(shifted(z ^ shifted(z, 31), 41), mx::float32) + 0.5f) * 0x1p-23f;
    return {mx::where(scores >= least, scores - mx::log(-mx::log(uniform)), x[7])};
}

static array noisy(const array &logits, Draws draws, const ComputeMode &mode) {
    const sampling &how = draws[0].how;
    const int rows = logits.shape(0), each = rows / draws.size();
    std::vector<uint64_t> keys;
    for (const Draw &draw : draws)
        for (int end = draw.n_earlier + draw.recent.size(), position = end - each; position < end; position++)
            keys.push_back(sampling_key(&draw.how, position));
    const array scores = logits / how.temperature;
    return mode.apply(with_noise, {scores, least_score(scores, how), array(keys.begin(), {rows, 1}),
                                   mx::arange(1, logits.shape(1) + 1), array(RANDOM_STEP, mx::uint64),
                                   array(RANDOM_MIX_1, mx::uint64), array(RANDOM_MIX_2, mx::uint64), dropped(scores)});
}

bool are_alike(const Draw &a, const Draw &b) {
    const auto settings = [](const sampling &how) {
        return std::tuple(how.temperature, how.top_k, how.top_p, how.min_p, how.presence_penalty, how.frequency_penalty,
                          how.repetition_penalty);
    };
    return settings(a.how) == settings(b.how) && !a.how.n_biases && !b.how.n_biases && !a.masks && !b.masks;
}

array draw_tokens(const array &logits, Draws draws, const ComputeMode &mode) {
    const Draw &draw = draws[0];
    const sampling &how = draw.how;
    array scores = logits;
    if (how.n_biases || sampling_has_penalties(&how) || how.temperature > 0) scores = mx::astype(scores, mx::float32);
    if (how.n_biases) scores = biased(scores, how);
    scores = penalized(scores, draws);
    array allowed = scores == scores; /* is not NaN */
    if (draw.masks) allowed = allowed && unpacked(draw.masks, scores.shape(0), scores.shape(1));
    scores = mx::where(allowed, scores, dropped(scores));
    if (how.temperature > 0) scores = noisy(scores, draws, mode);
    /* Even a banned token comes before one that the mask forbids. */
    if (draw.masks) scores = mx::where(allowed, mx::maximum(scores, like(scores, -1e38f)), dropped(scores));
    return mx::argmax(scores, 1);
}

array flag_not_finite(const array &tokens, const array &logits) {
    const array finite = mx::all(mx::abs(logits) < like(logits, INFINITY), 1);
    return mx::where(finite, tokens, array((uint32_t)SAMPLED_NOT_FINITE));
}

/* A NaN ranks below all numbers, but above the padding of a block, which is no token. */
array top_candidates(const array &logits) {
    const array scores = mx::astype(logits, mx::float32), lowest = array(-FLT_MAX);
    const Shortlist listed = shortlist(mx::where(scores > lowest, scores, lowest), TOP_K_CANDIDATES);
    const array best = cut(mx::argsort(-listed.scores, 1), 1, 0, TOP_K_CANDIDATES);
    const array tokens = mx::take_along_axis(listed.columns, best, 1);
    return mx::concatenate({tokens, mx::view(mx::take_along_axis(listed.scores, best, 1), mx::uint32)}, 1);
}
