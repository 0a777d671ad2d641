/* Decodes one step of a panel (code_panels.h) into unsigned byte codes with f32 scales and biases. Every function is
 * inlined with a constant format, which leaves only that format's few instructions. */
#pragma once

#include "backend/cpu/simd/tile.h"

/* What decoding a matrix needs beside its format. A weight is scale * (code - center_of(format)) + bias. */
struct decoder {
    enum dtype floats;
    bool stored_biases; /* the headers have biases or dmin */
    bool biased;        /* otherwise every bias is 0 */
    bool paired;        /* each even step has the biases of the next, so the two are added as one */
    float recenter;     /* what the bias gains, in scales, from centering the codes */
    int span_shift;
    size_t header_bytes;
    words table;            /* for codes that are looked up */
    const uint32_t *points; /* code_panel_points() */
};

/* A step of one panel after decoding: [group of the step][half of the panel], and the 16 vectors. */
struct unpacked_step {
    floats scales[2][2];
    union {
        floats biases[2][2];
        halves multipliers[2][2];
    };
    words codes[STEP_COLS / 2];
};

/* A step's indexes of more than a byte, put together in memory. */
struct wide_indexes {
    halves points[STEP_COLS / 4];
};

/* A step that is being read. */
struct step_reader {
    const struct unpacked_step *unpacked; /* if the format says so, and then there is nothing else */
    const char *header, *scales, *codes;
    halves high; /* of the indexes, in paired order */
    words signs[2], parities[2];
    const struct wide_indexes *indexes;
};

/* The code that the set's integer dot product takes for zero. */
INLINE int center_of(struct code_format f) {
    if (SHORT_SUMS) return f.range_bits == 4 ? 0 : 1 << (f.range_bits - 1);
    return f.range_bits == 8 ? BYTE_ZERO : 0;
}

/* Widening 16-bit sums is a multiplication. Where a step has two groups with integer scales and no biases, it applies
 * those scales at no cost, so that one float scale serves the step. On Zen 3 that makes Q6_K's GEMM 5% faster. */
INLINE bool has_multipliers(struct code_format f) {
    return SHORT_SUMS && f.group < STEP_COLS && center_of(f) && f.scales != SCALES_E4M3;
}

INLINE int table_entry(struct code_format f, int code) {
    if (f.coding != CODING_CODEBOOK) return (int)(coding_value(f.coding, code) / f.unit) + f.zero;
    if (f.signs == SIGNS_OF_DELTA) return 8 * (code % 4 - 1) + (code < 4 ? 1 : -1) + f.zero;
    return code == 0 ? 8 : code == 1 ? 25 : 43;
}

INLINE struct decoder decoder_for(struct code_format f, struct layout layout) {
    bool plain = f.scales == SCALES_IN_HEADER, either = plain && f.coding == CODING_AFFINE;
    struct decoder d = {plain ? layout.floats : DTYPE_F16, (either ? layout.coding : f.coding) == CODING_AFFINE};
    d.recenter = (float)(center_of(f) - (either ? layout_zero(layout) : f.zero));
    d.biased = d.stored_biases || !center_of(f) || d.recenter != 0;
    d.span_shift = span_shift(f, layout.group);
    d.paired = either && !center_of(f) && d.span_shift;
    d.header_bytes = (size_t)PANEL * header_bytes(f, d.stored_biases);
    if (f.coding == CODING_CODEBOOK) d.points = code_panel_points(layout.superblock);
    if (f.coding != CODING_IQ4 && f.coding != CODING_E2M1 && f.point_cols != 8) return d;
    uint8_t values[16];
    UNROLLED for (int i = 0; i < COUNT(values); i++) values[i] = (uint8_t)table_entry(f, i);
    UNROLLED for (int i = 0; i < LANES; i += 4) memcpy((uint32_t *)&d.table + i, values, sizeof values);
    return d;
}

/* Where a step and its header lie, from the start of a panel. */
struct step_place {
    size_t header, step;
};

INLINE struct step_place place_of(struct code_format f, const struct decoder *d, size_t step) {
    size_t span = step >> d->span_shift, bytes = (size_t)PANEL * step_bytes(f);
    return (struct step_place){span * d->header_bytes + (span << d->span_shift) * bytes,
                               (span + 1) * d->header_bytes + step * bytes};
}

/* From the place of the step before `step` to its own. */
INLINE struct step_place next_place(struct code_format f, const struct decoder *d, struct step_place place,
                                    size_t step) {
    place.step += (size_t)PANEL * step_bytes(f);
    if (step & ((1U << d->span_shift) - 1)) return place;
    return (struct step_place){place.step, place.step + d->header_bytes};
}

INLINE void widen_indexes(struct code_format f, const struct step_reader *s, struct wide_indexes *out) {
    int points = STEP_COLS / f.point_cols;
    int stride = f.high_bits + (f.signs == SIGNS_OF_DELTA && f.scales != SCALES_IN_HIGH);
    uint16_t mask = (uint16_t)(((1U << f.high_bits) - 1) << 8);
    UNROLLED for (int i = 0; i < points; i++) {
        halves high = i * stride > 8 ? s->high >> (i * stride - 8) : s->high << (8 - i * stride);
        out->points[i] = (widen_bytes(s->codes + i * PANEL) & 255) | (high & mask);
    }
    __asm__("" : "+m"(*out)); /* loading a lane is cheaper than extracting it */
}

INLINE struct step_reader open_step(struct code_format f, const char *panel, struct step_place place,
                                    struct wide_indexes *room) {
    struct step_reader s = {.header = panel + place.header, .scales = panel + place.step, .indexes = room};
    const char *high = s.scales + PANEL * step_scale_bytes(f), *signs = high + PANEL * step_high_bytes(f);
    s.codes = signs + PANEL * step_sign_bytes(f);
    if (step_high_bytes(f)) s.high = step_high_bytes(f) == 1 ? widen_bytes(high) : (halves)load(high);
    UNROLLED for (int half = 0; half < 2; half++) {
        if (step_sign_bytes(f)) s.signs[half] = (words)load(signs + half * sizeof(words));
        if (f.signs != SIGNS_WITH_PARITY) continue;
        words folded = s.signs[half] ^ s.signs[half] << 16;
        folded ^= folded << 8;
        s.parities[half] = (folded ^ folded << 4) >> 28;
        s.signs[half] ^= s.parities[half] << 28;
    }
    if (f.signs == SIGNS_WITH_PARITY) s.high = (halves)(s.parities[0] | s.parities[1] << 16);
    if (f.high_bits) widen_indexes(f, &s, room);
    return s;
}

INLINE floats to_floats(ints x) {
    return __builtin_convertvector(x, floats);
}

/* A superblock's integer scale for a group of the step. */
INLINE ints integer_scales(struct code_format f, const struct step_reader *s, int group, int half) {
    if (f.scales == SCALES_IN_PARITY) return (ints)(s->parities[half] * 2 + 1);
    if (f.scales == SCALES_IN_HIGH) return (ints)(((words)s->high >> (11 + 16 * half) & 14) | 1);
    if (f.scales == SCALES_ODD_NIBBLES) return (widen_int8(s->scales + half * LANES) >> 4 * group & 15) * 2 + 1;
    ints stored = widen_int8(s->scales + group * PANEL + half * LANES);
    return f.scales == SCALES_NIBBLES ? stored & 15 : stored;
}

INLINE ints integer_mins(struct code_format f, const struct step_reader *s, int group, int half) {
    if (f.scales == SCALES_NIBBLES) return widen_int8(s->scales + group * PANEL + half * LANES) >> 4 & 15;
    return widen_int8(s->scales + (STEP_COLS / f.group + group) * PANEL + half * LANES);
}

/* Returns what a group's 16-bit sums are multiplied by, in both halves of each lane. */
INLINE halves load_multipliers(struct code_format f, const struct step_reader *s, int group, int half) {
    if (!has_multipliers(f)) return (halves){0} + 1;
    if (f.unpacked) return s->unpacked->multipliers[group][half];
    words scales = (words)integer_scales(f, s, group, half);
    return (halves)((scales & 0xffff) | scales << 16);
}

INLINE void load_scales(struct code_format f, const struct decoder *d, const struct step_reader *s, int group,
                        floats out[2]) {
    if (f.unpacked) return (void)(out[0] = s->unpacked->scales[group][0], out[1] = s->unpacked->scales[group][1]);
    if (f.scales == SCALES_E4M3) widen_e4m3_panel(s->scales + group * PANEL, out);
    else widen_panel(d->floats, s->header, out);
    UNROLLED for (int half = 0; half < 2; half++) {
        if (f.scales == SCALES_E4M3) out[half] *= load(s->header + half * sizeof(floats)) * (f.unit / E4M3_WIDENED);
        else if (f.unit != 1) out[half] *= f.unit;
        if (f.scales != SCALES_E4M3 && f.scales != SCALES_IN_HEADER && !has_multipliers(f))
            out[half] *= to_floats(integer_scales(f, s, group, half));
    }
}

/* Only where the decoder is `biased`. */
INLINE void load_biases(struct code_format f, const struct decoder *d, const struct step_reader *s, int group,
                        const floats scales[2], floats out[2]) {
    if (f.unpacked) return (void)(out[0] = s->unpacked->biases[group][0], out[1] = s->unpacked->biases[group][1]);
    if (!d->stored_biases) return (void)(out[0] = scales[0] * d->recenter, out[1] = scales[1] * d->recenter);
    widen_panel(d->floats, s->header + SCALE_BYTES, out);
    UNROLLED for (int half = 0; half < 2; half++) {
        if (f.scales != SCALES_IN_HEADER) out[half] *= -to_floats(integer_mins(f, s, group, half));
        if (center_of(f)) out[half] = fused(scales[half], splat((float)center_of(f)), out[half]);
    }
}

/* One of the step's 16 vectors from a plane of `bits` bits, moved to bit `to` of each byte. */
INLINE words read_plane(const char *plane, int bits, unsigned vector, int to) {
    unsigned together = 8 / (unsigned)bits;
    words packed = (words)load(plane + vector / together * sizeof packed);
    int from = (int)(vector % together) * bits;
    if (bits == 8) return packed;
    if (bits == 4 && from) return high_nibbles(packed);
    return (from > to ? packed >> (from - to) : packed << (to - from)) & (((1U << bits) - 1) << to) * 0x01010101;
}

/* The word of code_panel_points() that each row has for one of the step's points. */
INLINE void read_points(struct code_format f, const struct decoder *d, const struct step_reader *s, int point,
                        words out[2]) {
    if (f.high_bits) gather(d->points, &s->indexes->points[point], 2, out);
    else gather(d->points, s->codes + point * PANEL, 1, out);
}

/* Gives magnitudes the signs of four columns, and moves them up to the format's zero. */
INLINE words with_signs(struct code_format f, words magnitudes, words signs, int octet, int quad) {
    int bit = octet + 4 * quad;
    words tops = bit ? (signs | 0x01010101) << (7 - bit) : signs << 7 | 0x01010101;
    return (words)((uint8s)negate_bytes(magnitudes, tops) + (uint8_t)f.zero);
}

INLINE void load_point_codes(struct code_format f, const struct decoder *d, const struct step_reader *s, int octet,
                             words out[2][2]) {
    read_points(f, d, s, f.point_cols == 4 ? 2 * octet : octet, out[0]);
    if (f.point_cols == 4) read_points(f, d, s, 2 * octet + 1, out[1]);
    UNROLLED for (int half = 0; half < 2; half++) {
        words ranks = out[0][half];
        int delta_bit = 16 * half + (f.scales == SCALES_IN_HIGH ? 15 : 4 * octet + 3);
        if (f.signs == SIGNS_OF_DELTA) ranks |= (words)((ints)((words)s->high << (31 - delta_bit)) >> 31) & 0x44444444;
        if (f.point_cols == 8)
            out[0][half] = look_up(d->table, ranks & 0x0f0f0f0f), out[1][half] = look_up(d->table, high_nibbles(ranks));
        if (f.signs == SIGNS_OF_DELTA) continue;
        UNROLLED for (int quad = 0; quad < 2; quad++) out[quad][half] =
            with_signs(f, out[quad][half], s->signs[half], octet, quad);
    }
}

/* One of the step's 16 vectors of codes, where there is no codebook. */
INLINE words load_vector(struct code_format f, const struct decoder *d, const struct step_reader *s, unsigned vector) {
    if (f.unpacked) return s->unpacked->codes[vector];
    int low = low_plane_bits(f);
    words codes = read_plane(s->codes, low, vector, 0);
    if (f.bits > low) codes |= read_plane(s->codes + 2 * low * sizeof codes, f.bits - low, vector, low);
    return f.coding == CODING_IQ4 || f.coding == CODING_E2M1 ? look_up(d->table, codes) : codes;
}

/* The codes of eight columns from 8 * octet on: [four columns][half of the panel]. */
INLINE void load_codes(struct code_format f, const struct decoder *d, const struct step_reader *s, int octet,
                       words out[2][2]) {
    if (f.coding == CODING_CODEBOOK) return load_point_codes(f, d, s, octet, out);
    UNROLLED for (int i = 0; i < 4; i++) out[i / 2][i % 2] =
        in_register(load_vector(f, d, s, (unsigned)(4 * octet + i)));
}

INLINE void unpack_step(struct code_format f, const struct decoder *d, const struct step_reader *s,
                        struct unpacked_step *out) {
    int groups = STEP_COLS / f.group;
    UNROLLED for (int group = 0; group < groups; group++) {
        load_scales(f, d, s, group, out->scales[group]);
        if (d->biased) load_biases(f, d, s, group, out->scales[group], out->biases[group]);
        UNROLLED for (int half = 0; half < 2; half++) if (has_multipliers(f)) out->multipliers[group][half] =
            load_multipliers(f, s, group, half);
    }
    UNROLLED for (int octet = 0; octet < STEP_COLS / 8; octet++) {
        words codes[2][2];
        load_codes(f, d, s, octet, codes);
        UNROLLED for (int i = 0; i < 4; i++) out->codes[4 * octet + i] = codes[i / 2][i % 2];
    }
}
