/* The paged KV cache on MLX: writes rows into the pool in place, quantizes them, and gathers and moves pages. */
#include "backend/mlx/kv.h"

/* The host waits for the device whenever this much has been copied, so a smaller budget would slow short contexts. */
constexpr size_t LEAST_COPY_BUDGET = 256 << 20;

namespace {
/* Gives its input's memory to an array that seems to be the only owner, so that the op which takes that array updates
 * it in place. Otherwise MLX would copy the whole plane whenever an unfinished kernel still reads some part of it. The
 * caller must see to it that no position is overwritten while it is being read. */
class SoleOwner : public mx::UnaryPrimitive {
  public:
    using UnaryPrimitive::UnaryPrimitive;
    const char *name() const override { return "SoleOwner"; }
    void eval_gpu(const Arrays &inputs, array &out) override { eval_cpu(inputs, out); }

    void eval_cpu(const Arrays &inputs, array &out) override {
        out.copy_shared_buffer(inputs[0]);
        Data &data = const_cast<Data &>(out.data_shared_ptr());
        const Keeper *earlier = std::get_deleter<Keeper>(data);
        data = Data(data.get(), Keeper{earlier ? earlier->owner : data});
    }

  private:
    using Data = std::shared_ptr<array::Data>;

    /* A deleter that deletes nothing, and keeps the true owner alive. */
    struct Keeper {
        Data owner;
        void operator()(array::Data *) const {}
    };
};
} // namespace

/* ---- Sizes ---- */

static size_t bytes_of_a_page(const array &plane) {
    return bytes_of({PAGE_TOKENS, plane.shape(1), plane.shape(3)}, plane.dtype());
}

Kv::Kv(const Layers &all, const ComputeMode &how, const limits &within) : layers(all), mode(how), bounds(within) {
    size_t largest_copy = 0, all_copies = 0;
    for (int i = 0; i < (int)layers.size(); i++) {
        const attention_op &op = *layers[i];
        const auto add = [&](PlaneKind kind, int heads, int width, mx::Dtype element) {
            planes.emplace(std::pair(i, kind), mx::zeros({0, heads, 1, width}, element));
        };
        const int groups = DIV_UP(op.head_dim, KV_GROUP); /* the last of several is padded */
        if (bounds.kv == KV_Q8) {
            add(PLANE_KV, 2 * op.kv_heads, groups * MIN(op.head_dim, (int)KV_GROUP), mx::int8);
            add(PLANE_SCALES, 2 * op.kv_heads, groups, mx::bfloat16);
        } else {
            add(PLANE_KV, 2 * op.kv_heads, op.head_dim, mode.type);
        }
        if (op.indexer.heads) add(PLANE_INDEX, 1, op.indexer.dim, mode.type);
        const int in_window = op.window + DFLASH_MAX_BLOCK + PAGE_TOKENS; /* a read starts with a whole page */
        const int positions = op.window ? MIN(in_window, bounds.context) : bounds.context;
        const size_t bytes = copy_bytes(i, DIV_UP(positions, PAGE_TOKENS), true);
        largest_copy = MAX(largest_copy, bytes), all_copies += bytes;
    }
    budget = MAX(largest_copy, MIN(all_copies, LEAST_COPY_BUDGET));
}

size_t Kv::page_bytes() const {
    size_t sum = 0;
    for (const auto &[key, plane] : planes) sum += bytes_of_a_page(plane);
    return sum;
}

size_t Kv::growth_bytes() const {
    size_t largest = 0;
    for (const auto &[key, plane] : planes) largest = MAX(largest, bytes_of_a_page(plane));
    return largest * bounds.pages;
}

/* Pages may be gathered, and then dequantized. The CPU's matmul takes no strides, and copies them for each query head.
 */
size_t Kv::copy_bytes(int layer, int pages, bool gathers) const {
    const array &kv = plane(layer, PLANE_KV);
    const int copies = (bounds.kv == KV_Q8) + (on_gpu() ? 0 : layers[layer]->heads / layers[layer]->kv_heads);
    size_t sum = bytes_of({copies, PAGE_TOKENS, kv.shape(1), kv.shape(3)}, mode.type);
    for (const auto &[key, part] : planes) sum += gathers && key.first == layer ? bytes_of_a_page(part) : 0;
    return sum * pages;
}

/* ---- Pages ---- */

/* The pool grows by a quarter at least, and one plane at a time. */
void Kv::reserve(int n) {
    const int before = places.size();
    if (n <= before) return;
    n = MAX(n, MIN(before + before / 4, bounds.pages));
    for (auto &[key, plane] : planes) {
        mx::synchronize();
        mx::clear_cache(); /* of scratch, and of the plane before */
        plane =
            before ? mx::pad(plane, std::vector{0}, mx::Shape{0}, mx::Shape{(n - before) * PAGE_TOKENS}, like(plane, 0))
                   : mx::zeros({n * PAGE_TOKENS, plane.shape(1), 1, plane.shape(3)}, plane.dtype());
        plane.eval();
    }
    mx::synchronize();
    mx::clear_cache();
    for (int page = before; page < n; page++) places.push_back(page), occupants.push_back(page);
    last_reads.resize(n);
}

/* Returns the rows of a plane that these places have. */
static array rows_at(const std::vector<int> &places) {
    std::vector<int> rows;
    for (int place : places)
        for (int i = 0; i < PAGE_TOKENS; i++) rows.push_back(place * PAGE_TOKENS + i);
    return array(rows.begin(), {(int)rows.size()});
}

/* Where memory is shared, save() and load() touch the planes themselves, once their last update is done. */
void Kv::save(int page, void *out) {
    Arrays sources = all_planes();
    if (on_cuda())
        for (array &x : sources) x = duplicate(cut(x, 0, places[page] * PAGE_TOKENS, PAGE_TOKENS));
    mx::eval(sources);
    char *next = (char *)out;
    for (array &x : sources) {
        const size_t bytes = bytes_of_a_page(x);
        memcpy(next, on_host<char>(x) + (on_cuda() ? 0 : places[page] * bytes), bytes);
        next += bytes;
    }
}

void Kv::load(int page, const void *in) {
    const char *next = (const char *)in;
    for (auto &[key, plane] : planes) {
        const size_t bytes = bytes_of_a_page(plane);
        if (on_cuda()) {
            array rows = uninitialized({PAGE_TOKENS, plane.shape(1), 1, plane.shape(3)}, plane.dtype());
            memcpy(rows.data<char>(), next, bytes);
            write(key.first, key.second, rows_at({places[page]}), rows);
        } else {
            memcpy(on_host<char>(plane) + places[page] * bytes, next, bytes);
        }
        next += bytes;
    }
    mx::eval(all_planes());
}

void Kv::copy(int from, int to) {
    move({places[from]}, {places[to]});
}

/* Copies some places to others, which may overlap them. The rows on their way take no more than growth_bytes(). */
void Kv::move(const std::vector<int> &from, const std::vector<int> &to) {
    const array sources = rows_at(from), targets = rows_at(to);
    const bool all_at_once = from.size() * page_bytes() <= growth_bytes();
    for (auto &[key, plane] : planes) {
        write(key.first, key.second, targets, mx::take(plane, sources, 0));
        if (!all_at_once) plane.eval(), mx::synchronize();
    }
    mx::eval(all_planes());
}

/* Returns a span's pages from the one of position `first` on. */
static std::span<const int> pages_of(const span &s, int first = 0) {
    return {s.pages + first / PAGE_TOKENS, s.pages + DIV_UP(s.pos + s.n_rows, PAGE_TOKENS)};
}

bool Kv::are_consecutive(std::span<const int> pages) const {
    for (size_t i = 1; i < pages.size(); i++)
        if (places[pages[i]] != places[pages[i - 1]] + 1) return false;
    return true;
}

bool Kv::is_lined_up(const span &s) const {
    return are_consecutive(pages_of(s));
}

/* The first page stays if the rest fit behind it. So a sequence that goes on costs at most a swap for each new page. */
void Kv::line_up(const span &s) {
    if (is_lined_up(s)) return;
    mx::synchronize();
    const std::span<const int> pages = pages_of(s);
    int place = places[pages[0]] + pages.size() <= places.size() ? places[pages[0]] : 0;
    const std::vector<int> before = places;
    for (int page : pages) {
        const int other = occupants[place++];
        std::swap(occupants[places[page]], occupants[places[other]]);
        std::swap(places[page], places[other]);
    }
    std::vector<int> from, to;
    for (size_t page = 0; page < places.size(); page++)
        if (places[page] != before[page]) from.push_back(before[page]), to.push_back(places[page]);
    move(from, to);
}

/* ---- Rows, in the graph ---- */

/* Metal orders a write after the earlier writes to its array, but not after the reads of another command buffer. So a
 * batch that overwrites what the batch before it reads has to wait for that one. */
void Kv::prepare(Spans spans, bool queued) {
    if (planes.empty()) return;
    bool overwrites = false;
    for (const span &s : spans)
        for (int pos = s.pos; pos < s.pos + s.n_rows; pos++) {
            const LastRead last = last_reads[s.pages[pos / PAGE_TOKENS]];
            overwrites |= last.batch == batches && pos % PAGE_TOKENS < last.positions;
        }
    if (queued && overwrites) mx::synchronize();
    copied_before = queued ? copied : 0;
    copied = 0;
    batches++;
    for (const span &s : spans)
        for (int first = 0; first < s.pos + s.n_rows; first += PAGE_TOKENS)
            last_reads[s.pages[first / PAGE_TOKENS]] = {batches, s.pos + s.n_rows - first};
}

void Kv::write(int layer, PlaneKind kind, const array &positions, const array &rows) {
    array &plane = planes.at({layer, kind});
    const auto stream = mx::default_stream(mx::default_device());
    plane = mx::scatter(array(plane.shape(), plane.dtype(), std::make_shared<SoleOwner>(stream), {plane}), positions,
                        mx::reshape(rows, {positions.shape(0), 1, plane.shape(1), 1, plane.shape(3)}), 0);
}

/* These three are KV_Q8 of backend.h. A NaN or an infinity reaches the scale, and from there the whole group. */
static Arrays q8_scales(const Arrays &largest) {
    return {mx::astype(mx::astype(largest[0], mx::float32) / 127.0f, mx::bfloat16)};
}

static Arrays q8_codes(const Arrays &x) {
    const array scales = mx::astype(x[1], mx::float32), codes = mx::round(mx::astype(x[0], mx::float32) / scales);
    return {
        mx::astype(mx::where(scales > 0.0f, mx::clip(codes, array(-127.0f), array(127.0f)), array(0.0f)), mx::int8)};
}

static Arrays q8_decoded(const Arrays &x) {
    return {x[0] * x[1]};
}

array Kv::positions_of(Spans spans) const {
    std::vector<int> list;
    for (const span &s : spans)
        for (int pos = s.pos; pos < s.pos + s.n_rows; pos++)
            list.push_back(places[s.pages[pos / PAGE_TOKENS]] * PAGE_TOKENS + pos % PAGE_TOKENS);
    return array(list.begin(), {(int)list.size()});
}

void Kv::append(int layer, const array &positions, const array &keys, const array &values,
                const std::optional<array> &index_keys) {
    array rows = mx::concatenate({keys, values}, 1);
    if (bounds.kv == KV_Q8) {
        const int padding = plane(layer, PLANE_KV).shape(3) - rows.shape(3);
        if (padding) rows = mx::pad(rows, std::vector{3}, mx::Shape{0}, mx::Shape{padding});
        rows = mx::reshape(rows, {rows.shape(0), rows.shape(1), plane(layer, PLANE_SCALES).shape(3), -1});
        const array scales = mode.apply(q8_scales, {mx::max(mx::abs(rows), 3, true)});
        write(layer, PLANE_SCALES, positions, scales);
        rows = mode.apply(q8_codes, {rows, scales});
    }
    write(layer, PLANE_KV, positions, rows);
    if (index_keys) write(layer, PLANE_INDEX, positions, *index_keys);
}

/* Returns the pages' rows of one plane. */
array Kv::gathered(int layer, PlaneKind kind, std::span<const int> pages) const {
    const array &all = plane(layer, kind);
    const int n = pages.size();
    if (are_consecutive(pages)) return cut(all, 0, places[pages[0]] * PAGE_TOKENS, n * PAGE_TOKENS);
    std::vector<int> list;
    for (int page : pages) list.push_back(places[page]);
    const array by_page = mx::unflatten(all, 0, {(int)places.size(), PAGE_TOKENS});
    return mx::flatten(mx::take(by_page, array(list.begin(), {n}), 0), 0, 1);
}

KvArrays Kv::read(int layer, const span &s, int first) const {
    const attention_op &op = *layers[layer];
    const std::span<const int> pages = pages_of(s, first);
    first -= first % PAGE_TOKENS;
    array rows = gathered(layer, PLANE_KV, pages);
    if (bounds.kv == KV_Q8) {
        const array scales = mx::swapaxes(mx::astype(gathered(layer, PLANE_SCALES, pages), mode.type), 2, 3);
        const array codes = mx::reshape(rows, {rows.shape(0), rows.shape(1), scales.shape(2), -1});
        rows = mx::reshape(mode.apply(q8_decoded, {codes, scales}), rows.shape());
    }
    const array both = swap_rows_and_heads(rows);
    const auto from_head = [&](int head) {
        return mx::slice(both, {0, head, 0, 0}, {1, head + op.kv_heads, s.pos + s.n_rows - first, op.head_dim});
    };
    KvArrays out = {from_head(0), from_head(op.kv_heads), std::nullopt, first};
    if (op.indexer.heads) out.index_keys = swap_rows_and_heads(gathered(layer, PLANE_INDEX, pages));
    return out;
}

bool Kv::admit_copy(int layer, const span &s, int first) {
    const std::span<const int> pages = pages_of(s, first);
    const size_t bytes = copy_bytes(layer, pages.size(), !are_consecutive(pages));
    const bool fits = copied_before + copied + bytes <= budget;
    if (!fits) copied_before = copied = 0;
    copied += bytes;
    return fits;
}

Arrays Kv::all_planes() const {
    Arrays all;
    for (const auto &[key, plane] : planes) all.push_back(plane);
    return all;
}
