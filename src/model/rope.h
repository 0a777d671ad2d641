/* RoPE's frequencies, from "rope_parameters" or the older "rope_theta" and "rope_scaling". The arithmetic is in f32 and
 * in transformers' order, because a position multiplies any rounding in a frequency. */
#pragma once

#include "model/config.h"

/* Sets rope_pairs and frequencies in a config whose head_dim and context have been read. */
bool rope_read(struct config *c, struct error *err);
