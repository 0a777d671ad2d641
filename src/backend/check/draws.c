/* The workloads for sampling: a sequence for each setting, all in one batch. Logits have a deviation near 1.4. */
#include "backend/check/workloads.h"

enum { ALPHABET = 12, PROMPT = 9 };

enum biases {
    NO_BIASES,
    LIFT_TEXT, /* the alphabet gets ahead of all other tokens, so that penalties decide among its letters */
    SCATTERED, /* as many as are allowed, up and down, bans among them */
};

/* The fields are those of struct sampling, except that 0 also turns off top_p and the repetition penalty. */
static const struct setting {
    float temperature, top_p, min_p, presence, frequency, repetition;
    int top_k, mask_tokens;
    enum biases biases;
} settings[] = {
    {.temperature = 0},
    {.temperature = 1},
    {.temperature = 0.03125f},
    {.temperature = 2, .top_k = 1},
    {.temperature = 4, .top_k = 20},
    {.temperature = 4, .top_k = 300},
    {.temperature = 1.5f, .top_k = 1000000},
    {.temperature = 1, .top_p = 0.5f},
    {.temperature = 0.25f, .top_p = 0.7f},
    {.temperature = 1, .top_p = 1e-9f},
    {.temperature = 1, .min_p = 0.2f},
    {.temperature = 0.7f, .top_k = 20, .top_p = 0.6f, .min_p = 0.05f},
    {.temperature = 0, .biases = SCATTERED},
    {.temperature = 1, .biases = SCATTERED, .min_p = 0.01f},
    {.temperature = 0, .biases = LIFT_TEXT, .presence = 1.5f},
    {.temperature = 0, .biases = LIFT_TEXT, .frequency = 1},
    {.temperature = 0, .biases = LIFT_TEXT, .repetition = 1.125f},
    {.temperature = 0.5f, .presence = -4, .frequency = -0.5f, .repetition = 0.5f},
    {.temperature = 1, .top_k = 5, .biases = LIFT_TEXT, .presence = 0.5f, .frequency = 0.25f, .repetition = 1.0625f},
    {.temperature = 0, .mask_tokens = 3},
    {.temperature = 2, .top_k = 20, .mask_tokens = 5},
    {.temperature = 1, .top_k = 10, .top_p = 0.8f, .mask_tokens = 40, .repetition = 2},
};

enum { SETTINGS = COUNT(settings) };

static void fill_biases(struct driver *d, struct logit_bias *lift, struct logit_bias *scattered) {
    for (int i = 0; i < ALPHABET; i++) lift[i] = (struct logit_bias){drive_letter(d, i), 12};
    int last = drive_letter(d, ALPHABET - 1), stride = last / SAMPLING_MAX_BIASES;
    for (int i = 0; i < SAMPLING_MAX_BIASES; i++)
        scattered[i] = (struct logit_bias){last - i * stride, i % 5 ? (float)drive_random(d, 9) - 3 : -INFINITY};
}

static struct sampling sampling_of(const struct setting *s, int seed) {
    return (struct sampling){.temperature = s->temperature,
                             .top_k = s->top_k,
                             .top_p = s->top_p > 0 ? s->top_p : 1,
                             .min_p = s->min_p,
                             .presence_penalty = s->presence,
                             .frequency_penalty = s->frequency,
                             .repetition_penalty = s->repetition > 0 ? s->repetition : 1,
                             .reply_start = PROMPT,
                             .seed = random_bits(6, (uint64_t)seed)};
}

/* Samples with every setting, or with `only` for all sequences. The penalties' token counts must survive rejected
 * drafts and a move to another slot, and must not survive into a slot's next sequence. */
static void draw(struct driver *d, int rounds, int steps, int max_draft, const struct setting *only) {
    struct logit_bias lift[ALPHABET], scattered[SAMPLING_MAX_BIASES];
    fill_biases(d, lift, scattered);
    for (int first = 0; first < rounds * SETTINGS; first += SETTINGS) {
        for (int i = 0; i < SETTINGS; i++) {
            const struct setting *own = only ? only : &settings[i];
            struct sampling s = sampling_of(own, first + i);
            if (own->biases == LIFT_TEXT) s.biases = lift, s.n_biases = COUNT(lift);
            if (own->biases == SCATTERED) s.biases = scattered, s.n_biases = COUNT(scattered);
            drive_sampling(d, first + i, s, own->mask_tokens);
            drive_prompt(d, first + i, PROMPT, 1);
        }
        drive_step(d);
        for (int step = 0; step < steps; step++) {
            for (int i = 0; step == 2 && i < SETTINGS; i++) drive_move(d, first + i);
            for (int i = 0; i < SETTINGS; i++) {
                int n_draft = (step + 1) % (max_draft + 1);
                drive_verify(d, first + i, n_draft, drive_random(d, n_draft + 1));
            }
            drive_step(d);
        }
        for (int i = 0; i < SETTINGS; i++) drive_end(d, first + i);
    }
}

static void run_many_draws(struct driver *d) {
    draw(d, 4, 8, 4, NULL);
}

static void run_few_draws(struct driver *d) {
    draw(d, 1, 1, 1, NULL);
}

/* A back end may sample such sequences together. The penalties favour what a sequence has had, so its counts decide. */
static void run_like_draws(struct driver *d) {
    draw(d, 1, 3, 2,
         &(struct setting){.temperature = 1, .top_k = 20, .presence = -2, .frequency = -1, .repetition = 0.5f});
}

/* Limits the drafter to the first NARROW_TOKENS: with `narrow` by draft_tokens, whatever the biases say of the rest,
 * and otherwise by banning the rest. */
static void draft_from_first(struct driver *d, bool narrow) {
    struct logit_bias rest[1000];
    for (int i = 0; i < COUNT(rest); i++) rest[i] = (struct logit_bias){NARROW_TOKENS + i, narrow ? 5 : -INFINITY};
    drive_draft_tokens(d, narrow ? NARROW_TOKENS : 0);
    for (int i = 0; i < SETTINGS; i++) {
        struct sampling s = sampling_of(&settings[i], i);
        s.biases = rest, s.n_biases = COUNT(rest);
        drive_sampling(d, i, s, settings[i].mask_tokens);
        drive_prompt(d, i, PROMPT, 1);
    }
    for (int step = 0; step < 2; step++) {
        drive_step(d);
        for (int i = 0; i < SETTINGS; i++) verify_at_random(d, i, 3);
    }
    drive_step(d);
}

static void run_narrow_drafts(struct driver *d) {
    draft_from_first(d, true);
}

static void run_banned_drafts(struct driver *d) {
    draft_from_first(d, false);
}

#define DRAW_LIMITS(max_draft)                                                                                         \
    { SETTINGS + 1, 64, 0, SETTINGS *PROMPT, SETTINGS *(1 + (max_draft)), max_draft, 2 }

const struct workload many_draws = {run_many_draws, 4 * SETTINGS, DRAW_LIMITS(4), ALPHABET};
const struct workload few_draws = {run_few_draws, SETTINGS, DRAW_LIMITS(1), ALPHABET};
const struct workload like_draws = {run_like_draws, SETTINGS, DRAW_LIMITS(2), ALPHABET};
const struct workload narrow_drafts = {run_narrow_drafts, SETTINGS, DRAW_LIMITS(3), ALPHABET};
const struct workload banned_drafts = {run_banned_drafts, SETTINGS, DRAW_LIMITS(3), ALPHABET};
