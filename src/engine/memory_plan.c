/* Divides a device's memory among weights, scratch, recurrent state, snapshots and KV pages, by binary search on the
 * back end's footprint. */
#include "engine/memory_plan.h"

#include <limits.h>
#include <stdlib.h>

#include "backend/streaming.h"
#include "base/size.h"
#include "engine/cache/tiers.h"
#include "engine/host_weights.h"
#include "engine/split_plan.h"

enum {
    CACHED_CONTEXTS = 4, /* pages for this many beyond those of the slots, where they fit */
    LEAST_SNAPSHOTS = 2, /* for each context: before its last reply and after it */
    MOST_SNAPSHOTS = 4,
    PINNED_SNAPSHOTS = 6,   /* beside pinned experts. With two, a request waits for the last one's to be written out */
    LEAST_CHUNK_ROWS = 512, /* a smaller chunk would cost much speed, and save little scratch */
    LEAST_ENCODER_ROWS = 1024,   /* an encoder's matrices are narrow, so it takes more rows to keep every thread busy */
    REST_OF_PROCESS = 384 << 20, /* bytes, for tokenizers, grammars and requests */
    CONTEXT_STEP = 1024,         /* a context of 16 steps or more that the memory bounds is a multiple of this */
    LEAST_RESIDENT_CONTEXT = 4096, /* a dense model that has less with its weights on the card streams some */
    MOVED_WEIGHTS_SLOTS = 2,       /* a server's, where each slot's state pushes more weights off the card */
    MOVED_WEIGHTS_DRAFT = 15,      /* so does the log of each further draft */

    /* This part of a dense model's weights crosses the link in about the time that the others take. An RTX 4060 Ti
     * reads its memory 22 times as fast as its link, a 5060 Ti and a 5080 19 times, and a 4080 29 times. */
    HIDDEN_STREAMING_PART = 20,
};

/* ---- Budgets ---- */

/* The margin is for the driver, the rest of this process and the other programs of the machine. */
static size_t margin_of(size_t free_bytes) {
    return MIN(free_bytes / 16, (size_t)2 << 30);
}

size_t plan_budget(size_t free_bytes, size_t memory) {
    return MIN(memory ? memory : SIZE_MAX, free_bytes - margin_of(free_bytes));
}

size_t plan_steady_free(size_t now, size_t earlier) {
    return MAX(now, earlier) - MIN(now, earlier) <= margin_of(now) / 2 ? earlier : now;
}

static size_t less(size_t bytes, size_t taken) {
    return bytes - MIN(bytes, taken);
}

size_t plan_bytes(struct backend *backend, const struct program *program, struct limits limits) {
    return footprint_bytes(backend->calls->footprint(backend, program, &limits), &limits);
}

/* A card's page tables take 8 bytes for each 4 KiB of pinned memory. */
size_t plan_driver_bytes(const struct backend *backend, struct footprint size) {
    return backend->driver_bytes ? backend->driver_bytes + size.host / 512 : 0;
}

/* Shares a split's budget out by what is free. Each card keeps a margin of its own. */
static struct split_cards share_among_cards(struct backend *backend) {
    struct split_cards cards = {0};
    size_t free_bytes[MAX_CARDS], all = 0;
    for (int i = 0; i < backend->split_cards; i++)
        all += free_bytes[i] = MAX(backend->calls->card_free_memory(backend, i), 1);
    for (int i = 0; i < backend->split_cards; i++)
        cards.shares[i] = (double)plan_budget(free_bytes[i], 0) / (double)plan_budget(all, 0);
    return cards;
}

/* Returns the budget that the limits need. In a split it deals the layers too. */
static size_t settle(struct backend *backend, const struct program *program, const struct split_cards *cards,
                     struct limits *limits) {
    if (backend->split_cards) return split_plan_deal(backend, program, cards, limits).budget;
    return plan_bytes(backend, program, *limits);
}

static int pages_for(int slots, int context) {
    return (int)MIN(slots * DIV_UP((int64_t)context, PAGE_TOKENS), INT_MAX / PAGE_TOKENS);
}

/* ---- Refusals ---- */

/* The message gives the shortfall, since two sizes that are close would print the same. */
void plan_refuse(const char *device, size_t needed, size_t there, const char *as, struct error *err) {
    error_set(err, "the model needs %s of memory on %s, %s more than is %s", size_text((int64_t)needed).text, device,
              size_text((int64_t)(needed - there)).text, as);
}

static void refuse_split(struct backend *backend, const struct program *program, const struct split_cards *cards,
                         struct limits limits, size_t budget, const char *as, struct error *err) {
    struct split_need need = split_plan_deal(backend, program, cards, &limits);
    char *card = format("card %d of %s", need.card + 1, backend->name);
    size_t there = (size_t)((double)budget * cards->shares[need.card]);
    plan_refuse(card, need.card_bytes, MIN(there, need.card_bytes - 1), as, err);
    free(card);
    if (program->encoder) return;
    error_set(err, "%s, and only a model on one card can keep %s in host memory", err->text,
              program_first_moe(program) ? "experts" : "weights");
}

/* Returns whether --quant would save memory, judged by the embedding. It leaves alone an encoder, and what a file
 * stores quantized. */
static bool could_quantize(const struct program *program) {
    const struct matrix *table = program->embedding;
    return !program->encoder && table->layout.bits > 4 && (table->source == MATRIX_RANDOM || !table->stored.group);
}

/* Ends a refusal with the remedies that apply. */
static void add_remedies(const struct program *program, struct limits limits, bool budget_given, struct error *err) {
    const char *remedies[] = {budget_given ? "a larger --memory" : NULL,
                              could_quantize(program) ? "--quant q4" : NULL,
                              limits.draft ? "--draft off" : NULL,
                              limits.slots > 1 ? "fewer requests at once" : NULL,
                              limits.pages > 1 ? "a shorter --context" : NULL,
                              "a smaller model"};
    bool any = false;
    for (int i = 0; i < COUNT(remedies); i++) {
        if (!remedies[i]) continue;
        error_set(err, "%s%s%s", err->text, !any ? "; use " : i < COUNT(remedies) - 1 ? ", " : " or ", remedies[i]);
        any = true;
    }
}

bool plan_memory(struct backend *backend, const struct program *program, struct limits *limits, struct error *err) {
    limits->pages = pages_for(1, limits->context);
    struct split_cards cards = share_among_cards(backend);
    size_t needed = settle(backend, program, &cards, limits);
    size_t budget = plan_budget(backend->calls->free_memory(backend), 0);
    if (needed <= budget) return true;
    if (backend->split_cards) refuse_split(backend, program, &cards, *limits, budget, "free", err);
    else plan_refuse(backend->name, needed, budget, "free", err);
    add_remedies(program, *limits, false, err);
    return false;
}

/* ---- An engine's plan ---- */

/* What makes an engine faster or lets it serve more, and is given up before any of the wanted context is. */
struct extras {
    int slots;
    int snapshots; /* for the cache */
    int draft;
    int chunk_rows;
    int merges; /* 1 if a card has scratch for merged chunks, which the host's memory always has */
};

struct planner {
    struct backend *backend;
    const struct program *program;
    const struct engine_options *options;
    enum kv_type kv;
    bool offload;
    int expert_slots, streamed_ops; /* at their leanest, until the context and the extras are settled */
    bool keeps_weights;             /* those two must stay 0 */
    struct footprint size;          /* of the smallest limits; only its scratch and state depend on them */
    size_t budget;
    size_t staging; /* the part of the budget for the cache's lower tiers */
    struct split_cards cards;
};

static size_t budget_of(struct backend *backend, const struct engine_options *options) {
    size_t free_bytes = options->free_bytes ? options->free_bytes : backend->calls->free_memory(backend);
    return plan_budget(free_bytes, options->memory);
}

/* Adds what the planner has chosen of the KV type and of host memory. */
static struct limits with_choices(const struct planner *p, struct limits limits) {
    limits.kv = p->kv;
    limits.offload = p->offload;
    limits.expert_slots = p->expert_slots;
    limits.streamed_ops = p->streamed_ops;
    limits.pageable = limits_move_weights(&limits) && p->backend->pinning != PINS_ALL;
    return limits;
}

static bool moves_weights(const struct planner *p) {
    return p->expert_slots || p->streamed_ops;
}

static void measure(struct planner *p) {
    struct limits smallest =
        with_choices(p, (struct limits){.slots = 1, .context = PAGE_TOKENS, .pages = 1, .rows = 1, .out_rows = 1});
    p->size = p->backend->calls->footprint(p->backend, p->program, &smallest);
}

static struct planner planner_for(struct backend *backend, const struct program *program,
                                  const struct engine_options *options, enum kv_type kv, size_t budget) {
    struct planner p = {backend, program, options, kv, .budget = budget, .cards = share_among_cards(backend)};
    measure(&p);
    const struct cache_options *cache = &options->cache;
    bool stages = tiers_wanted(backend, cache) || (cache->leaves_room_for_tiers && !cache->off);
    if (stages && !backend->own_memory) p.staging = 2 * tiers_staging_bytes(p.size);
    return p;
}

/* Returns the planner with `offload`, if the back end has that. */
static struct planner offloading(struct planner p) {
    p.offload = p.backend->offloads && p.backend->pinning != PINS_NOTHING && !p.program->encoder;
    if (p.offload) measure(&p);
    return p;
}

/* Returns the planner that keeps the most weights on the host: all the experts but those of one token, or every linear
 * of a dense model's layers. */
static struct planner leanest(struct planner p) {
    p = offloading(p);
    if (!p.backend->offloads || p.program->encoder || p.keeps_weights) return p;
    const struct moe_op *moe = program_first_moe(p.program);
    if (moe) p.expert_slots = moe->n_active;
    else p.streamed_ops = streaming_most(p.program);
    measure(&p);
    return p;
}

static int wanted_context(const struct engine_options *options) {
    return options->wanted_context ? options->wanted_context : options->context;
}

/* The scheduler may merge chunks where that changes no bits, unless the user has set their size. */
static bool may_merge_chunks(const struct planner *p, int chunk_rows) {
    return p->backend->chunk_grain && chunk_rows % p->backend->chunk_grain == 0 && !p->options->chunk_rows;
}

/* Returns the plan with these extras and the pages of one context. */
static struct memory_plan lay_out(const struct planner *p, struct extras extras, int context) {
    int64_t all_rows = (int64_t)p->options->context * extras.slots;
    int chunk_rows = (int)MIN(extras.chunk_rows, all_rows);
    bool merges = may_merge_chunks(p, extras.chunk_rows) && (extras.merges || !p->backend->own_memory);
    int prefill_rows = merges ? MAX(chunk_rows, (int)MIN(p->backend->chunk_rows, all_rows)) : chunk_rows;
    struct limits limits = {.slots = extras.slots,
                            .context = context,
                            .pages = pages_for(1, context),
                            .rows = prefill_rows + extras.slots - 1,
                            .out_rows = p->program->encoder ? chunk_rows : extras.slots,
                            .snapshots = p->size.snapshot ? 1 + extras.snapshots : 0}; /* with SPARE_SNAPSHOT */
    limits = with_choices(p, limits);
    return (struct memory_plan){chunk_rows, prefill_rows, draft_widen(limits, p->program, extras.draft)};
}

static size_t bytes_of(const struct planner *p, struct limits limits) {
    return p->staging + settle(p->backend, p->program, &p->cards, &limits);
}

static size_t bytes_with(const struct planner *p, struct extras extras, int context) {
    return bytes_of(p, lay_out(p, extras, context).limits);
}

static int one_page(const struct planner *p) {
    return MIN(p->options->context, PAGE_TOKENS);
}

static size_t room_for_pages(const struct planner *p, struct extras extras) {
    return less(p->budget, bytes_with(p, extras, one_page(p)));
}

/* Returns the snapshots for a cache of so many contexts. They get an eighth of the room, or up to a quarter if that is
 * too few. Offloaded ones are few, since some hosts can pin little. */
static int count_snapshots(const struct planner *p, struct extras others, int contexts, int most_for_each) {
    const struct cache_options *cache = &p->options->cache;
    if (!p->size.snapshot || cache->off) return 0;
    if (cache->snapshots) return cache->snapshots;
    if (p->offload) return p->expert_slots && p->backend->pinning == PINS_ALL ? PINNED_SNAPSHOTS : LEAST_SNAPSHOTS;
    others.snapshots = 0;
    size_t fit = room_for_pages(p, others) / p->size.snapshot;
    size_t least = (size_t)LEAST_SNAPSHOTS * contexts, most = (size_t)most_for_each * contexts;
    return (int)MIN(MAX(fit / 8, MIN(fit / 4, least)), most);
}

/* Decoding streams wait for each prefill chunk, so a server's is shorter than the one with the best throughput. An
 * encoder's holds its longest text, so that the scheduler never cuts one. With cached experts, a chunk of any length
 * waits for all the others to cross the link, so it is long. Streamed linears are far fewer bytes for each FLOP, and
 * there a long chunk's scratch would only have more of them streamed. */
static int usual_chunk_rows(const struct planner *p, bool serving) {
    int best = p->backend->chunk_rows;
    if (p->program->encoder) return MAX(p->options->context, MAX(best, LEAST_ENCODER_ROWS));
    bool shorter = p->streamed_ops || (serving && !p->expert_slots);
    int brief = MIN(DIV_UP(best, 4), p->backend->chunk_grain == 1 ? PAGE_TOKENS : best); /* a CPU's rows are slow */
    return p->options->chunk_rows ? p->options->chunk_rows : shorter ? brief : best;
}

/* Returns the least that an engine is given of each extra that the user has not set. */
static struct extras least_extras(const struct planner *p) {
    struct extras extras = {.slots = MAX(p->options->slots, 1),
                            .draft = draft_least_depth(p->options->drafts),
                            .chunk_rows = usual_chunk_rows(p, true)};
    if (!p->program->encoder && !p->options->chunk_rows) extras.chunk_rows = MIN(extras.chunk_rows, LEAST_CHUNK_ROWS);
    extras.snapshots = count_snapshots(p, extras, 1, LEAST_SNAPSHOTS);
    return extras;
}

static int most_slots(const struct planner *p) {
    return p->options->slots ? p->options->slots : moves_weights(p) ? MOVED_WEIGHTS_SLOTS : p->backend->serving_slots;
}

/* Returns the default extras. A slot's recurrent state takes memory even while it is idle, so all slots together get
 * an eighth of what the weights leave. */
static struct extras usual_extras(const struct planner *p, bool serving) {
    const struct engine_options *options = p->options;
    size_t room = less(p->budget, p->size.weights);
    struct extras extras = {MAX(options->slots, 1), .chunk_rows = usual_chunk_rows(p, serving),
                            .merges = !moves_weights(p)};
    if (!options->slots && serving)
        extras.slots = (int)MAX(1, MIN(room / 8 / MAX(p->size.state, 1), (size_t)most_slots(p)));
    extras.draft = draft_depth(options->drafts, p->backend, p->program, room, lay_out(p, extras, one_page(p)).limits);
    if (moves_weights(p) && !options->drafts.max) extras.draft = MIN(extras.draft, MOVED_WEIGHTS_DRAFT);
    extras.snapshots = count_snapshots(p, extras, extras.slots + CACHED_CONTEXTS, MOST_SNAPSHOTS);
    return extras;
}

/* Returns what a server's extras would add to the least, if memory were no object. */
static size_t bytes_of_all_extras(const struct planner *p) {
    struct planner unbounded = *p;
    unbounded.budget = SIZE_MAX;
    return less(bytes_with(p, usual_extras(&unbounded, true), one_page(p)),
                bytes_with(p, least_extras(&unbounded), one_page(p)));
}

/* Returns the bytes that the extras keep beside so many of KV: two parts in five, until they have all that they use. */
static size_t kept_for_extras(size_t kv_bytes, size_t all_extras) {
    return MIN(kv_bytes / 3 * 2, all_extras);
}

/* Returns the longest context that fits, or 0. Beyond the wanted one, it shares the memory with the extras. Scratch
 * may grow with the context too, so this searches instead of dividing. */
static int longest_context(const struct planner *p) {
    struct extras least = least_extras(p);
    int asked = p->options->context, wanted_pages = pages_for(1, wanted_context(p->options));
    int low = 0, high = pages_for(1, asked);
    size_t all_extras = high > wanted_pages ? bytes_of_all_extras(p) : 0;
    for (int pages = high; low < high; pages = high - (high - low) / 2) {
        size_t kept = kept_for_extras(p->size.page * MAX(pages - wanted_pages, 0), all_extras);
        if (bytes_with(p, least, MIN(asked, pages * PAGE_TOKENS)) + kept <= p->budget) low = pages;
        else high = pages - 1;
    }
    int context = low * PAGE_TOKENS;
    if (context >= asked) return asked;
    return context < 16 * CONTEXT_STEP ? context : context - context % CONTEXT_STEP;
}

/* Takes a planner that keeps more on the host, if that gets the context nearer to the wanted one. It costs speed, so it
 * is not used to go beyond that. */
static int try_offloading(struct planner *p, struct planner trial, int context) {
    int offloaded =
        trial.offload || moves_weights(&trial) ? MIN(longest_context(&trial), wanted_context(p->options)) : 0;
    if (offloaded > context || !context) *p = trial;
    return MAX(context, offloaded);
}

/* Returns the planner of a dense model that streams what the wanted context needs, or as much as its other weights
 * hide. */
static struct planner streaming_little(struct planner p) {
    p = leanest(p);
    size_t hidden = program_bytes_per_token(p.program) / HIDDEN_STREAMING_PART;
    int most = p.streamed_ops;
    for (p.streamed_ops = 0; p.streamed_ops < most; p.streamed_ops++) {
        if (bytes_with(&p, least_extras(&p), wanted_context(p.options)) <= p.budget) break;
        if (host_weights_streamed_bytes(p.program, &(struct limits){.streamed_ops = p.streamed_ops + 1}) > hidden)
            break;
    }
    measure(&p);
    return p;
}

/* Returns the context, and has the planner offload as far as that needs. A cache of nearly all the experts seldom
 * misses, but beyond a few, every streamed byte slows each step. So a dense model streams more only if it could hardly
 * run otherwise. That goes for all weights that cannot be pinned. */
static int choose_context(struct planner *p) {
    int context = longest_context(p), wanted = wanted_context(p->options);
    if (context < wanted) context = try_offloading(p, offloading(*p), context);
    bool moe = program_first_moe(p->program), pins = p->backend->pinning == PINS_ALL;
    if (context < wanted && pins && !moe) context = try_offloading(p, streaming_little(*p), context);
    int enough = moe && pins ? wanted : MIN(wanted, LEAST_RESIDENT_CONTEXT);
    return context < enough ? try_offloading(p, leanest(*p), context) : context;
}

/* Changes one of the extras to `value`, if that is more and fits. */
static bool try_raising(const struct planner *p, struct extras *extras, int *extra, int value, int context) {
    int before = *extra;
    *extra = value;
    if (value > before && bytes_with(p, *extras, context) <= p->budget) return true;
    *extra = before;
    return false;
}

/* Halving gives up more than it must, so this takes back what still fits, a step of each extra in turn. */
static struct extras take_back(const struct planner *p, struct extras e, struct extras usual, int context) {
    for (bool raised = true; raised;) {
        raised = try_raising(p, &e, &e.draft, MIN(2 * e.draft + 1, usual.draft), context);
        raised |= try_raising(p, &e, &e.snapshots, MIN(e.snapshots + 1, usual.snapshots), context);
        raised |= try_raising(p, &e, &e.slots, MIN(e.slots + 1, usual.slots), context);
    }
    try_raising(p, &e, &e.merges, usual.merges, context);
    return e;
}

/* Returns the plan with the most extras beside a context that fits with the least. A shorter chunk slows every prompt,
 * so it is the last resort. */
static struct memory_plan fit_extras(const struct planner *p, int context) {
    struct extras least = least_extras(p), usual = usual_extras(p, p->options->serving), extras = usual;
    for (;;) {
        if (bytes_with(p, extras, context) <= p->budget)
            return lay_out(p, take_back(p, extras, usual, context), context);
        if (extras.merges) {
            extras.merges = 0;
        } else if (extras.slots > least.slots || extras.snapshots > least.snapshots || extras.draft > least.draft) {
            extras.slots = MAX(DIV_UP(extras.slots, 2), least.slots);
            extras.snapshots = MAX(extras.snapshots / 2, least.snapshots);
            extras.draft = MAX(extras.draft / 2, least.draft);
        } else if (extras.chunk_rows > least.chunk_rows) {
            usual.chunk_rows = MAX(extras.chunk_rows / 2, least.chunk_rows);
            extras = usual;
        } else {
            return lay_out(p, least, context);
        }
    }
}

/* Moves `*count`, a member of `limits`, as near to `best` as fits. */
static void approach(const struct planner *p, struct limits *limits, int *count, int best) {
    for (int fits = *count, beyond = best + (best > fits ? 1 : -1); abs(beyond - fits) > 1; *count = fits) {
        *count = (fits + beyond) / 2;
        if (bytes_of(p, *limits) <= p->budget) fits = *count;
        else beyond = *count;
    }
}

/* Gives the memory that is left to the weights that would otherwise cross the link. */
static void bring_back_weights(const struct planner *p, struct limits *limits) {
    if (p->expert_slots) approach(p, limits, &limits->expert_slots, program_first_moe(p->program)->n_experts);
    if (p->streamed_ops) approach(p, limits, &limits->streamed_ops, 1);
}

/* Adds pages for the other slots and for the cache, as far as they fit. */
static void add_pages(const struct planner *p, struct limits *limits) {
    int copies = limits->slots; /* a request that resumes within a cached page copies it */
    int cached = p->options->cache.off ? 0 : MAX(pages_for(CACHED_CONTEXTS, limits->context), copies);
    int high = MIN(pages_for(limits->slots, limits->context) + cached, INT_MAX / PAGE_TOKENS);
    struct limits trial = *limits;
    for (trial.pages = high; limits->pages < high; trial.pages = high - (high - limits->pages) / 2)
        if (bytes_of(p, trial) <= p->budget) *limits = trial;
        else high = trial.pages - 1;
}

static bool is_budgeted(const struct engine_options *options) {
    return options->memory && !options->cache.unbudgeted;
}

/* Takes the vision tower's bytes out of the budget, unless that would cost any of this context. */
static enum encoder_room reserve_for_encoder(struct planner *p, int context) {
    struct planner trial = *p;
    if (p->backend->split_cards) trial.cards.tower_bytes = p->options->encoder_bytes;
    else trial.budget = less(p->budget, p->options->encoder_bytes);
    if (p->options->encoder_bytes && longest_context(&trial) < context)
        return is_budgeted(p->options) ? ROOM_NONE : ROOM_IF_FREE;
    *p = trial;
    return ROOM_RESERVED;
}

/* Returns the pages that the pool may grow to for the cache's sake. In host memory, a budget must also cover the rest
 * of the process, and free memory is shared with other programs. */
static int count_idle_pages(const struct planner *p, struct limits limits) {
    int pages = limits.pages;
    if (p->backend->own_memory) return pages;
    limits.pages = 1;
    limits.context = one_page(p);
    size_t room = less(p->budget, bytes_of(p, limits));
    size_t idle = is_budgeted(p->options) ? room - MIN(room / 4, REST_OF_PROCESS) : room / 2;
    return (int)MIN(idle / MAX(p->size.page, 1), (size_t)pages);
}

/* 8 bits are taken before anything is offloaded, so 16 bits are tried only without that. */
static int context_with_kv(void *planner, enum kv_type kv) {
    const struct planner *p = planner;
    struct planner trial = planner_for(p->backend, p->program, p->options, kv, p->budget);
    trial.keeps_weights = p->keeps_weights;
    return kv == KV_BF16 ? longest_context(&trial) : choose_context(&trial);
}

/* An encoder has no KV cache. */
static enum kv_choice kv_choice_of(const struct program *program, const struct engine_options *options) {
    return program->encoder ? KV_CHOOSE_BF16 : options->kv;
}

static bool make_plan(struct backend *backend, const struct program *program, const struct engine_options *options,
                      bool keeps_weights, struct memory_plan *plan, struct error *err) {
    struct planner p = {backend, program, options, .keeps_weights = keeps_weights,
                        .budget = budget_of(backend, options)};
    struct kv_trial trial = {wanted_context(options), context_with_kv, &p};
    p = planner_for(backend, program, options, kv_choose(kv_choice_of(program, options), trial), p.budget);
    p.keeps_weights = keeps_weights;
    enum encoder_room encoder_room = reserve_for_encoder(&p, wanted_context(options));
    int context = choose_context(&p);
    /* An expert cache leaves nothing free, and loses little to a tower. Streamed weights would slow every token. */
    if (p.expert_slots && encoder_room != ROOM_RESERVED) encoder_room = reserve_for_encoder(&p, MAX(context, 1));
    if (!context) {
        bool given = p.budget == options->memory;
        *plan = lay_out(&p, least_extras(&p), one_page(&p));
        const char *as = given ? "allowed" : "free";
        if (backend->split_cards) refuse_split(backend, program, &p.cards, plan->limits, p.budget, as, err);
        else plan_refuse(backend->name, bytes_of(&p, plan->limits), p.budget, as, err);
        add_remedies(program, plan->limits, given, err);
        return false;
    }
    *plan = fit_extras(&p, context);
    bring_back_weights(&p, &plan->limits);
    add_pages(&p, &plan->limits);
    settle(backend, program, &p.cards, &plan->limits);
    plan->idle_pages = count_idle_pages(&p, plan->limits);
    plan->encoder_room = encoder_room;
    return true;
}

bool plan_engine(struct backend *backend, const struct program *program, const struct engine_options *options,
                 struct memory_plan *plan, struct error *err) {
    if (!make_plan(backend, program, options, false, plan, err)) return false;
    if (!limits_move_weights(&plan->limits) || !backend->pinnable_bytes) return true;
    size_t host = backend->calls->footprint(backend, program, &plan->limits).host;
    if (host <= backend->pinnable_bytes || make_plan(backend, program, options, true, plan, err)) return true;
    return fail_in(err, "the host has too little memory to pin %s of the weights", size_text((int64_t)host).text);
}

/* ---- What an engine needs ---- */

struct memory_needs plan_needs(struct backend *backend, const struct program *program,
                               const struct engine_options *options, int context) {
    bool q8 = kv_choice_of(program, options) == KV_CHOOSE_Q8;
    struct planner p = planner_for(backend, program, options, q8 ? KV_Q8 : KV_BF16, 0);
    struct planner lean = leanest(p);
    struct memory_needs needs = {offloading(p).size.weights, bytes_with(&lean, least_extras(&lean), one_page(&p))};
    p.budget = SIZE_MAX;
    if (backend->split_cards) p.cards.tower_bytes = options->encoder_bytes; /* and so `bare` includes it */
    size_t bare = bytes_with(&p, least_extras(&p), context), all_extras = bytes_of_all_extras(&p);
    size_t tower = options->encoder_bytes - p.cards.tower_bytes;
    needs.context = bare + kept_for_extras(bare - p.size.weights, all_extras) + tower;
    needs.most = bare + all_extras + tower + p.size.page * pages_for(most_slots(&p) - 1 + CACHED_CONTEXTS, context);
    return needs;
}

size_t plan_room_for_weights(struct backend *backend, const struct program *program,
                             const struct engine_options *options, int context) {
    bool q8 = kv_choice_of(program, options) != KV_CHOOSE_BF16;
    struct planner p = planner_for(backend, program, options, q8 ? KV_Q8 : KV_BF16, SIZE_MAX);
    return less(budget_of(backend, options), bytes_with(&p, least_extras(&p), context) - p.size.weights);
}
