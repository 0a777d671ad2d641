/* The list of checks, and how each is judged. */
#pragma once

#include "backend/check/check.h"
#include "backend/check/test_model.h"
#include "backend/check/workloads.h"

enum judge {
    AGAINST_REF, /* the logits are near those that ref gives for each text in one plain chunk */
    SAME_BITS,   /* they equal those of the baseline workload on one thread */
    SAME_DRAWS,  /* only the tokens are judged, which must not change when no logits are asked for */
    SAME_DRAFTS, /* only the drafter's tokens are judged, which must be those of the baseline workload */
};

struct check {
    enum check_size size;
    const char *name;
    const struct workload *workload;
    struct test_model model;
    enum judge judge;
    const struct workload *baseline;
    enum span_fields fields; /* a baseline workload uses none */
    enum kv_type kv;
    int expert_slots, streamed_ops; /* as in struct limits; a baseline workload has neither */
    bool pageable;
    int cards;      /* 0, or it is split over so many; a baseline workload runs on one */
    int threads;    /* 0 for the caller's choice */
    bool host_only; /* a shape or a promise that GPUs do not have */
};

extern const struct check checks[];
extern const int n_checks;
