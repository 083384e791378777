// Attention over a paged cache: causal, or bidirectional within each chunk.
//
// A page holds, for each key head, keys as [size][kPageTokens] and then values as [kPageTokens][value size]. So keys
// sit in the lanes for the scores, and a value's components for the mixing. The running softmax moves in spans that
// start at fixed positions, and a query therefore gets the same bits whichever queries run beside it.
#include "kernels/formats.h"
#include "kernels/functions.h"
#include "kernels/ops.h"

namespace adjudge::ISA {
namespace {

constexpr int kSpanPages = 4, kSpanKeys = kSpanPages * kPageTokens, kSpanVectors = kSpanKeys / kLanes;
constexpr int kTileQueries = 6, kTileVectors = kTileSums / kTileQueries;
constexpr int kTaskQueries = 96;                   // a query here is one token's, for one head
constexpr int kWidenedQueries = 3 * kTileQueries;  // from so many on, widening a span once repays itself
constexpr float kInfinity = __builtin_inff();

// One op's part of the pages.
struct Pages {
  Pages(const Op& op, const Context& context)
      : batch(context.batch),
        cache(context.plan.cache),
        offset(op.cache_offset),
        size(op.head_size),
        heads(context.y.width / size),
        value_size(context.z.width / heads),
        value_bytes(cache.format == Format::f16 ? 2 : 4) {}

  INLINE int head_values() const { return kPageTokens * (size + value_size); }

  INLINE char* at(int sequence, int position, int head) const {
    const int page = batch.block_tables[ptrdiff_t(sequence) * batch.pages_per_sequence + position / kPageTokens];
    return cache.pages + (page * cache.page_values + offset + ptrdiff_t(head) * head_values()) * value_bytes;
  }

  const Batch& batch;
  const Cache& cache;
  int64_t offset;
  int size, heads, value_size, value_bytes;
};

// Stores `count` values, `stride` apart.
INLINE void write(Format format, const float* source, int count, char* page, int first, int stride) {
  if (format == Format::f32) {
    for (int i = 0; i < count; ++i) reinterpret_cast<float*>(page)[first + i * stride] = source[i];
    return;
  }
  for_vectors(count, [&](int i, int n) __attribute__((always_inline)) {
    const Shorts halves = to_f16(load(source + i, n));
    for (int lane = 0; lane < n; ++lane) reinterpret_cast<uint16_t*>(page)[first + (i + lane) * stride] = halves[lane];
  });
}

void write_pages(const Pages& pages, const Context& context) {
  constexpr int kTaskTokens = 64;
  const Batch& batch = context.batch;
  const int tokens = context.y.rows, blocks = divide_up(tokens, kTaskTokens);
  context.pool.for_each(pages.heads * blocks, [&](int task, int) {
    const int head = task / blocks, first = task % blocks * kTaskTokens;
    for (int token = first, sequence = 0; token < min(tokens, first + kTaskTokens); ++token) {
      while (batch.offsets[token_rows][sequence + 1] <= token) ++sequence;
      const int place = batch.positions[token] % kPageTokens;
      char* const page = pages.at(sequence, batch.positions[token], head);
      write(pages.cache.format, context.y.row(token) + head * pages.size, pages.size, page, place, kPageTokens);
      write(pages.cache.format, context.z.row(token) + head * pages.value_size, pages.value_size, page,
            kPageTokens * pages.size + place * pages.value_size, 1);
    }
  });
}

// Fetches a line of each of a span's pages at each step, which is the pace at which a tile of few queries reads them.
struct Upcoming {
  const char* pages[kSpanPages];
  int bytes, done = 0;

  INLINE void step() {
    if (done >= bytes) return;
    UNROLL for (const char* page : pages) prefetch(page + done);
    done += kCacheLine;
  }
};

// scores [kQueries][kSpanKeys], from vector `first` on = queries [kQueries][stride] times the keys of the pages.
template <class Element, int kQueries>
[[gnu::noinline]] void score_tile(const float* queries, int stride, int size, const char* const* pages, int first,
                                  float* scores, Upcoming& upcoming) {
  Upcoming fetch = upcoming;
  const char* keys[kTileVectors];
  UNROLL for (int v = 0; v < kTileVectors; ++v) {
    keys[v] = pages[(first + v) * kLanes / kPageTokens] + (first + v) * kLanes % kPageTokens * Element::kBytes;
  }
  Vec sums[kQueries][kTileVectors] = {};
  _Pragma("GCC unroll 2") for (ptrdiff_t k = 0; k < size; ++k) {
    if (kQueries < kTileQueries && (Element::kBytes == 4 || k % 2)) fetch.step();
    Vec lanes[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) lanes[v] =
        Element::read(keys[v] + k * kPageTokens * Element::kBytes, 0, kLanes);
    UNROLL for (int q = 0; q < kQueries; ++q) {
      const Vec factor = splat(queries[q * stride + k]);
      UNROLL for (int v = 0; v < kTileVectors; ++v) accumulate(sums[q][v], factor, lanes[v]);
    }
  }
  upcoming.done = fetch.done;
  UNROLL for (int q = 0; q < kQueries; ++q) {
    UNROLL for (int v = 0; v < kTileVectors; ++v) store(scores + q * kSpanKeys + (first + v) * kLanes, sums[q][v]);
  }
}

struct Mixing {
  const float *shares, *decays;  // [queries][kSpanKeys] and [queries]
  const char* const* pages;
  int first_value, value_size;  // where a page's values start, and the size of each
  int keys;
  float* mixed;  // [queries][stride]
  int stride;
};

// mixed = mixed * decay + shares times values, for some vectors of columns. Only a single vector may lack lanes.
template <class Element, int kQueries, int kVectors>
[[gnu::noinline]] void mix_tile(const Mixing& work, int column, Upcoming& upcoming) {
  Upcoming fetch = upcoming;
  const int count = kVectors > 1 ? kLanes : work.value_size - column;
  const ptrdiff_t value_bytes = work.value_size * Element::kBytes;
  Vec sums[kQueries][kVectors] = {};
  for (int first = 0; first < work.keys; first += kPageTokens) {
    const char* value = work.pages[first / kPageTokens] + (work.first_value + column) * Element::kBytes;
    const float *share = work.shares + first, *const end = work.shares + min(work.keys, first + kPageTokens);
    for (; share < end; ++share, value += value_bytes) {
      if (kQueries < kTileQueries) fetch.step();
      Vec lanes[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) lanes[v] = Element::read(value, v * kLanes, count);
      UNROLL for (int q = 0; q < kQueries; ++q) {
        const Vec factor = splat(share[q * kSpanKeys]);
        UNROLL for (int v = 0; v < kVectors; ++v) accumulate(sums[q][v], factor, lanes[v]);
      }
    }
  }
  upcoming.done = fetch.done;
  UNROLL for (int q = 0; q < kQueries; ++q) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      float* const target = work.mixed + q * work.stride + column + v * kLanes;
      store(target, fma(load(target), splat(work.decays[q]), sums[q][v]));
    }
  }
}

// Up to kTaskQueries queries of one sequence that share a key head, in the order of their positions.
class PagedHead {
 public:
  static int stride(int size) { return (divide_up(size, kLineFloats) | 1) * kLineFloats; }

  static size_t floats(const Pages& pages) {
    return size_t(kTaskQueries) * (stride(pages.size) + stride(pages.value_size) + kSpanKeys) +
           kSpanPages * pages.head_values();
  }

  PagedHead(const Op& op, const Context& context, const Pages& pages, int sequence, int head, int first, int count,
            float* memory)
      : op_(op),
        context_(context),
        pages_(pages),
        sequence_(sequence),
        head_(head),
        first_(first),
        count_(count),
        sharing_(context.x.width / context.y.width),
        query_stride_(stride(pages.size)),
        mixed_stride_(stride(pages.value_size)),
        reach_(op.window < 0 ? INT32_MAX / 2 : op.window),
        queries_(memory),
        mixed_(queries_ + count * query_stride_),
        scores_(mixed_ + count * mixed_stride_),
        widened_(scores_ + count * kSpanKeys) {}

  void run() {
    open();
    const int last = positions_[count_ - 1];
    for (int start = max(0, positions_[0] - reach_) / kSpanKeys * kSpanKeys; start <= last; start += kSpanKeys) {
      const char* span[kSpanPages];  // past the last page, that one stands in
      for (int p = 0; p < kSpanPages; ++p) span[p] = pages_.at(sequence_, min(start + p * kPageTokens, last), head_);
      upcoming_ = {{}, start + kSpanKeys <= last ? pages_.head_values() * pages_.value_bytes : 0};
      for (int p = 0; p < kSpanPages; ++p)
        upcoming_.pages[p] = pages_.at(sequence_, min(start + kSpanKeys + p * kPageTokens, last), head_);
      if (pages_.cache.format == Format::f32) {
        absorb<F32>(start, span);
      } else if (count_ < kWidenedQueries) {
        absorb<F16>(start, span);
      } else {
        for (int p = 0; p < kSpanPages; ++p) {
          float* const target = widened_ + p * pages_.head_values();
          if (start + p * kPageTokens <= last) widen<F16>(span[p], 0, pages_.head_values(), target);
          span[p] = start + p * kPageTokens <= last ? reinterpret_cast<const char*>(target) : span[0];
        }
        absorb<F32>(start, span);
      }
    }
    close();
  }

 private:
  INLINE int row(int query) const {
    return context_.batch.offsets[op_.x.kind][sequence_] + (first_ + query) / sharing_;
  }
  INLINE int query_head(int query) const { return head_ * sharing_ + (first_ + query) % sharing_; }

  void open() {
    const Batch& batch = context_.batch;
    const float scale = op_.scalar * kLog2E;  // scores are powers of two
    const int last_token = batch.offsets[token_rows][sequence_ + 1] - 1;
    for (int q = 0; q < count_; ++q) {
      const int token = op_.x.kind == selected_rows ? batch.selected[row(q)] : row(q);
      positions_[q] = batch.positions[op_.causal ? token : last_token];
      const float* const source = context_.x.row(row(q)) + query_head(q) * pages_.size;
      for_vectors(pages_.size,
                  [&](int i, int n) { store(queries_ + q * query_stride_ + i, load(source + i, n) * scale); });
      totals_[q] = Vec{};
    }
    for (int q = 0; q < count_ + kLanes; ++q)
      largest_[q] = -0x1p127f;  // finite, so that a span with no visible key gives no NaN
    std::memset(mixed_, 0, size_t(count_) * mixed_stride_ * sizeof(float));
  }

  template <class Element>
  void absorb(int start, const char* const* span) {
    // The queries that see any of the span. Positions rise, so they are a run.
    int first = 0, end = count_;
    while (first < end && positions_[first] < start) ++first;
    while (first < end && positions_[end - 1] - reach_ >= start + kSpanKeys) --end;
    const auto keys_seen = [&](int q, int count) { return min(kSpanKeys, positions_[q + count - 1] + 1 - start); };
    for (int q = first; q < end; q += kTileQueries) {
      with_count<kTileQueries>(min(kTileQueries, end - q), [&](auto count) {
        for (int v = 0; v * kLanes < keys_seen(q, count); v += kTileVectors) {
          score_tile<Element, count>(queries_ + q * query_stride_, query_stride_, pages_.size, span, v,
                                     scores_ + q * kSpanKeys, upcoming_);
        }
      });
    }
    for (int q = first; q < end; q += kLanes) soften(start, q, min(kLanes, end - q));
    for (int q = first; q < end; q += kTileQueries) {
      with_count<kTileQueries>(min(kTileQueries, end - q), [&](auto count) {
        const Mixing work{scores_ + q * kSpanKeys,    decays_ + q,       span,
                          kPageTokens * pages_.size,  pages_.value_size, keys_seen(q, count),
                          mixed_ + q * mixed_stride_, mixed_stride_};
        int column = 0;
        for (; column + kTileVectors * kLanes <= pages_.value_size; column += kTileVectors * kLanes) {
          mix_tile<Element, count, kTileVectors>(work, column, upcoming_);
        }
        for (; column < pages_.value_size; column += kLanes) mix_tile<Element, count, 1>(work, column, upcoming_);
      });
    }
  }

  // Turns the scores of up to kLanes queries into shares, relative to each one's largest score so far.
  [[gnu::noinline]] void soften(int start, int first, int count) {
    Ints lane_keys;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) lane_keys[lane] = start + lane;
    Vec tops[kLanes];
    for (int i = 0; i < kLanes; ++i) tops[i] = splat(-kInfinity);
    for (int i = 0; i < count; ++i) {
      float* const scores = scores_ + (first + i) * kSpanKeys;
      const int highest = positions_[first + i], lowest = highest - reach_;
      if (lowest > start || highest < start + kSpanKeys - 1) {
        UNROLL for (int k = 0; k < kSpanKeys; k += kLanes) {
          const Ints hidden = (lane_keys + k < lowest) | (lane_keys + k > highest);
          store(scores + k, hidden ? splat(-kInfinity) : load(scores + k));
        }
      }
      Vec top = load(scores);
      UNROLL for (int v = 1; v < kSpanVectors; ++v) top = at_least(load(scores + v * kLanes), top);
      tops[i] = top;
    }
    const Vec earlier = load(largest_ + first),
              largest = at_least(reduce_each(tops, [](Vec a, Vec b) { return at_least(a, b); }), earlier);
    store(largest_ + first, largest);
    store(decays_ + first, exp2_negative(earlier - largest));
    for (int q = first; q < first + count; ++q) {
      float* const scores = scores_ + q * kSpanKeys;
      const Vec top = splat(largest_[q]);
      Vec total = totals_[q] * decays_[q];
      UNROLL for (int k = 0; k < kSpanKeys; k += kLanes) {
        const Vec share = exp2_negative(load(scores + k) - top);
        store(scores + k, share);
        total += share;
      }
      totals_[q] = total;
    }
  }

  void close() const {
    for (int q = 0; q < count_; ++q) {
      const float inverse = 1 / sum(totals_[q]);
      float* const target = context_.out.row(row(q)) + query_head(q) * pages_.value_size;
      for_vectors(pages_.value_size,
                  [&](int i, int n) { store(target + i, load(mixed_ + q * mixed_stride_ + i) * inverse, n); });
    }
  }

  const Op& op_;
  const Context& context_;
  const Pages& pages_;
  const int sequence_, head_, first_, count_, sharing_, query_stride_, mixed_stride_, reach_;
  float *const queries_, *const mixed_, *const scores_, *const widened_;
  Upcoming upcoming_;
  int positions_[kTaskQueries];                                           // of the last key that each query sees
  float largest_[kTaskQueries + kLanes], decays_[kTaskQueries + kLanes];  // read a vector at a time from any query
  Vec totals_[kTaskQueries];                                              // of the shares so far, by lane
};

}  // namespace

void cached_attention(const Op& op, const Context& context) {
  const Pages pages(op, context);
  write_pages(pages, context);

  const int32_t* const offsets = context.batch.offsets[op.x.kind];
  const int sequences = context.batch.sequences, threads = context.pool.size(),
            sharing = context.x.width / context.y.width;
  const size_t thread_floats = PagedHead::floats(pages);
  float* const memory = context.scratch.reserve(threads * thread_floats + sequences + 1);
  // Few queries are spread over the threads, even if several then read the same keys.
  const int block_queries =
      max(1, min(kTaskQueries, divide_up(context.x.rows * sharing, divide_up(threads, pages.heads))));
  auto* const blocks_before = reinterpret_cast<int32_t*>(memory + threads * thread_floats);
  const auto queries = [&](int sequence) { return (offsets[sequence + 1] - offsets[sequence]) * sharing; };
  blocks_before[0] = 0;
  for (int s = 0; s < sequences; ++s) blocks_before[s + 1] = blocks_before[s] + divide_up(queries(s), block_queries);
  const int blocks = blocks_before[sequences];
  context.pool.for_each(pages.heads * blocks, [&](int task, int thread) {
    const int block = task % blocks;
    int sequence = 0;
    while (blocks_before[sequence + 1] <= block) ++sequence;
    const int first = (block - blocks_before[sequence]) * block_queries;
    PagedHead(op, context, pages, sequence, task / blocks, first, min(block_queries, queries(sequence) - first),
              memory + thread * thread_floats)
        .run();
  });
}

}  // namespace adjudge::ISA
