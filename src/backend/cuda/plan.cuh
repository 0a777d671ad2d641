/* A program laid out in device memory: weights, scratch and slots. */
#pragma once

#include <vector>

#include "backend/cuda/attention.cuh"
#include "backend/cuda/deltanet.cuh"
#include "backend/cuda/gemm.cuh"
#include "backend/cuda/sample.cuh"
#include "backend/cuda/stream.cuh"

/* An op, with its vectors in device memory. */
struct Node : op {
    Tiles weights;         /* of embed and linear */
    const float *out_norm; /* if it writes the stream: the norm of the next reader, or null */
    size_t offset;         /* attention: of its part of a page. deltanet: of its part of a slot's state */
};

/* The projections and features of one kind of pass, by buffer. There is only ever one stream alive. */
template <class T>
struct Values {
    std::vector<Rows<T>> projections;
    std::vector<Operand> features;
};

struct Plan {
    const program &source;
    const limits bounds;
    footprint size = {};
    std::vector<Node> nodes;
    int select; /* the index of that op */

    Pass *pass;
    Slots slots;
    Rows<bf16> queries;

    /* For generated rows, and for whatever follows select. */
    FewStream few_stream;
    Values<float> few;
    Partials partials;
    Sampler sampler;
    Rows<uint32_t> masks;    /* by draw */
    Rows<logit_bias> biases; /* by draw */

    /* For a prompt's rows. */
    Rows<float> stream;
    Rows<bf16> normalized;
    Values<bf16> many;
    GemmScratch gemm;
    ChunkScratch chunks;

    /* Only measures. */
    Plan(const program &source, const limits &bounds);

    /* Allocates, and uploads the weights. */
    void load(const Gpu &gpu);

    DeltanetState state_of(const Node &node) const {
        return {node.deltanet, bounds.draft + 1, slots.states + node.offset, slots.state_bytes};
    }

  private:
    DeviceMemory weight_memory, scratch_memory, state_memory;

    void lay_out_weights(Arena &arena, const Gpu *gpu);
    void lay_out_values(Arena &arena);
    void lay_out_scratch(Arena &arena);
    void upload_matrices(const Gpu &gpu) const;
};
