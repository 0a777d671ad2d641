/* A compiled program: turns batches into passes, and keeps the host's side of pages, slots and results. */
#pragma once

#include "backend/cuda/walk.cuh"

class Runner {
  public:
    Runner(const Gpu &gpu, const program &source, const limits &bounds);
    Runner(const Runner &) = delete;
    ~Runner();

    /* What is saved with a slot's device state. */
    struct SlotState {
        int settled; /* the position that deltanet's matrices stand at; later rows are in its log */
    };
    static footprint measure(const program &source, const limits &bounds);

    void reserve(int n_pages);
    void submit(const batch &work, double *op_seconds);
    void wait();

    void seq_save(int slot, void *state) const;
    void seq_load(int slot, const void *state, const int *tokens, int n);
    void page_save(int page, void *kv) const;
    void page_load(int page, const void *kv);

  private:
    /* A batch that has been submitted. */
    struct Pending {
        Event done = create_event(cudaEventDisableTiming);
        PinnedMemory sampled;            /* [out_rows] ints, which the device writes */
        std::vector<int *> destinations; /* of each */
    };

    /* A pass in the making, with each draw's mask and where its logits go, if it has them. */
    struct Builder {
        Pass pass = {};
        const uint32_t *masks[FEW_ROWS];
        float *logits[FEW_ROWS];
    };

    const Gpu &gpu;
    Plan plan;
    std::unique_ptr<Walker> walker;
    std::vector<DeviceMemory> slabs;
    std::vector<char *> pages;  /* the address of each */
    std::vector<char *> tables; /* what plan.slots.pages holds */
    std::vector<SlotState> slots;
    Pending queue[BACKEND_QUEUE];
    unsigned submitted = 0, waited = 0;
    const batch *unfilled = nullptr; /* the one being submitted, until its masks have been asked for */

    void send_pages(const span &s);
    void add_span(Pass &pass, const span &s, bool generated);
    void add_draws(Builder &b, const span &s, int first_out, int n, int first_row);
    void fill_masks();
    void run_draws(const Builder &b);
    void run_prompt(const span &s);
    void run_generated(const batch &work);
};
