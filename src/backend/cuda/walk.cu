#include "backend/cuda/walk.cuh"

#include "backend/cuda/product.cuh"

static int rows_of(int bucket) {
    return 1 << bucket;
}

static int bucket_of(int rows) {
    int bucket = 0;
    while (rows_of(bucket) < std::min(rows, FEW_ROWS)) bucket++;
    return bucket;
}

template <class T>
static Rows<T> projection(const Plan &plan, const Values<T> &values, view v) {
    return values.projections[plan.source.values[v.value].buffer].from_column(v.offset);
}

template <class T>
static Operand feature(const Plan &plan, const Values<T> &values, int value) {
    return values.features[plan.source.values[value].buffer];
}

template <class T>
static Attention<T> attention_of(const Plan &plan, const Values<T> &values, const Node &node) {
    const attention_op &op = node.attention;
    return {op,
            plan.source.epsilon,
            plan.pass,
            plan.slots.pages,
            node.offset,
            projection(plan, values, op.q),
            projection(plan, values, op.k),
            projection(plan, values, op.v),
            plan.queries,
            feature(plan, values, node.out)};
}

template <class T>
static Deltanet<T> deltanet_of(const Plan &plan, const Values<T> &values, const Node &node) {
    const deltanet_op &op = node.deltanet;
    return {plan.state_of(node),
            plan.source.epsilon,
            plan.pass,
            projection(plan, values, op.qkv),
            projection(plan, values, op.z),
            projection(plan, values, op.a),
            projection(plan, values, op.b),
            feature(plan, values, node.out)};
}

/* After the head comes the next step's first product. */
static Tiles next_weights(const Plan &plan, int index) {
    do index = (index + 1) % plan.source.n_ops;
    while (plan.nodes[index].kind != OP_LINEAR);
    return plan.nodes[index].weights;
}

static Product product_of(const Plan &plan, int index, int most_rows) {
    const Node &node = plan.nodes[index];
    const linear_op &op = node.linear;
    /* After a prompt, the kernel just ahead writes the pass, so what follows select cannot read it early. */
    const int *n_rows = index > plan.select ? nullptr : &plan.pass->n_rows;
    Product p = {node.weights, op.norm ? plan.few_stream.weighted : feature(plan, plan.few, op.in), n_rows, most_rows};
    if (op.norm) p.squares = plan.few_stream.squares, p.epsilon = plan.source.epsilon;
    if (op.swiglu) p.swiglu = feature(plan, plan.few, node.out);
    else if (op.residual != NO_VALUE) p.stream = plan.few_stream, p.norm = node.out_norm;
    else p.projection = projection(plan, plan.few, {node.out, 0}), p.bias = op.bias;
    p.next = next_weights(plan, index);
    return p;
}

static Gemm gemm_of(const Plan &plan, const Node &node, int n_rows) {
    const linear_op &op = node.linear;
    Gemm g = {node.weights, op.norm ? Operand::plain(plan.normalized) : feature(plan, plan.many, op.in), n_rows,
              op.bias};
    if (op.swiglu) g.swiglu = feature(plan, plan.many, node.out);
    else if (op.residual != NO_VALUE) g.stream = plan.stream;
    else g.projection = projection(plan, plan.many, {node.out, 0});
    return g;
}

void Walker::launch_few(int index, int most_rows) const {
    const Node &node = plan.nodes[index];
    switch (node.kind) {
    case OP_EMBED:
    case OP_SELECT:
    case OP_SAMPLE: break;
    case OP_LINEAR: multiply_few(gpu, product_of(plan, index, most_rows)); break;
    case OP_ATTENTION: attend_generated(gpu, attention_of(plan, plan.few, node), most_rows, plan.partials); break;
    case OP_DELTANET: deltanet_generated(gpu, deltanet_of(plan, plan.few, node), most_rows); break;
    }
}

void Walker::launch_many(int index, const Pass &pass) const {
    const Node &node = plan.nodes[index];
    switch (node.kind) {
    case OP_EMBED: embed_prompt(gpu, pass, plan.pass, plan.slots, node.weights, plan.stream); break;
    case OP_LINEAR:
        if (node.linear.norm)
            normalize(gpu, plan.stream, pass.n_rows, node.weights.inputs, plan.nodes[node.linear.in].out_norm,
                      plan.source.epsilon, plan.normalized);
        blas.multiply(gpu, gemm_of(plan, node, pass.n_rows));
        break;
    case OP_ATTENTION: attend_prompt(gpu, attention_of(plan, plan.many, node), pass.n_rows); break;
    case OP_DELTANET:
        if (pass.spans[0].n_accepted) deltanet_settle(gpu, plan.state_of(node), plan.pass);
        deltanet_prompt(gpu, deltanet_of(plan, plan.many, node), pass.n_rows, plan.chunks);
        break;
    case OP_SELECT:
    case OP_SAMPLE: break;
    }
}

template <class F>
void Walker::timed(int index, F launch) {
    if (!op_seconds) return launch();
    float milliseconds;
    check(cudaEventRecord(started.get(), gpu.stream), "timing an op");
    launch();
    check(cudaEventRecord(ended.get(), gpu.stream), "timing an op");
    gpu.finish();
    check(cudaEventElapsedTime(&milliseconds, started.get(), ended.get()), "timing an op");
    op_seconds[index] += milliseconds / 1e3;
}

void Walker::walk_few(int first, int most_rows) {
    for (int i = first; i < plan.source.n_ops - 1; i++) timed(i, [&] { launch_few(i, most_rows); });
}

void Walker::capture(int bucket) {
    Owned<cudaGraph_t, cudaGraphDestroy> graph;
    const auto end_capture = [&] {
        cudaGraph_t captured = nullptr;
        const cudaError_t status = cudaStreamEndCapture(gpu.stream, &captured);
        graph.reset(captured);
        return status;
    };
    check(cudaStreamBeginCapture(gpu.stream, cudaStreamCaptureModeThreadLocal), "capturing a graph");
    try {
        walk_few(1, rows_of(bucket));
    } catch (...) {
        end_capture(); /* or no memory could be freed */
        throw;
    }
    check(end_capture(), "capturing a graph");
    cudaGraphExec_t ready;
    check(cudaGraphInstantiate(&ready, graph.get()), "building a graph");
    graphs[bucket].reset(ready);
    check(cudaGraphUpload(ready, gpu.stream), "building a graph");
}

Walker::Walker(const Gpu &gpu, const Plan &plan) : gpu(gpu), plan(plan), blas(gpu, plan.gemm) {
    const int most_rows = std::min(plan.bounds.rows, plan.bounds.slots * (1 + plan.bounds.draft));
    for (int bucket = 0; bucket <= bucket_of(most_rows); bucket++) capture(bucket);
}

void Walker::run_generated(const Pass &pass) {
    const Node &embed = plan.nodes[0];
    timed(0,
          [&] { embed_generated(gpu, pass, plan.pass, plan.slots, embed.weights, plan.few_stream, embed.out_norm); });
    if (op_seconds) walk_few(1, rows_of(bucket_of(pass.n_rows)));
    else check(cudaGraphLaunch(graphs[bucket_of(pass.n_rows)].get(), gpu.stream), "launching a graph");
}

void Walker::run_prompt(const Pass &pass) {
    for (int i = 0; i < plan.select; i++) timed(i, [&] { launch_many(i, pass); });
}

void Walker::run_outputs(const Pass &pass, int first_row) {
    timed(plan.select, [&] {
        select_rows(gpu, pass, plan.pass, plan.stream.from_row(first_row), plan.few_stream,
                    plan.nodes[plan.select].out_norm);
    });
    walk_few(plan.select + 1, rows_of(bucket_of(pass.n_rows)));
}

void Walker::run_sample(const Pass &pass) {
    timed(plan.source.n_ops - 1, [&] { sample(gpu, plan.sampler, pass.n_draws); });
}
