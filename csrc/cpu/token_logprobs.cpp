// Log-softmax and gather on the CPU. One thread owns a row and reads it from memory once, block by block from the left,
// so a row's result depends neither on its neighbours nor on the number of threads.
#include "../token_logprobs.h"

#include <algorithm>

#include "simd.h"

namespace opera {
namespace {

// Values in a block. It is read twice, for its maximum and for its sums, so it and the next must fit the L1 cache.
constexpr int64_t kBlock = 2048;
// Independent accumulators, to cover the latency of an addition.
constexpr int kChains = 4;
// With fewer logits than this, waking other threads takes longer than the work.
constexpr int64_t kThreadedLogits = 1 << 15;
constexpr int64_t kCacheLine = 64;

// Calls visit(chain, values) on x[0, count), padded with -inf. Meanwhile it prefetches `ahead` values further on.
template <int64_t ahead, class T, class Visit>
OPERA_INLINE void sweep(const T* x, int64_t count, Visit visit) {
  int64_t i = 0;
  for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) {
      // A prefetch is a hint, which may name any address.
      if (ahead && chain * kLanes * sizeof(T) % kCacheLine == 0) __builtin_prefetch(x + i + chain * kLanes + ahead);
      visit(chain, load(x + i + chain * kLanes));
    }
  }
  for (; i < count; i += kLanes) visit(0, load(x + i, std::min<int64_t>(kLanes, count - i), -kInfinity));
}

template <bool with_entropy, class T>
Summary summarise_block(const T* x, int64_t count, float rate) {
  Vec tops[kChains], totals[kChains] = {}, moments[kChains] = {};
  for (Vec& top : tops) top = splat(Summary{}.top);
  sweep<0>(x, count, [&](int chain, Vec values) { tops[chain] = max(values, tops[chain]); });
  const float top = reduce_max(max(max(tops[0], tops[1]), max(tops[2], tops[3])));
  sweep<kBlock>(x, count, [&](int chain, Vec values) {
    const Vec t = floor_exponent((values - top) * rate), power = exp2_floored(t);
    totals[chain] += power;
    if (with_entropy) moments[chain] += t * power;
  });
  return {top, reduce_sum(totals[0] + totals[1] + totals[2] + totals[3]),
          reduce_sum(moments[0] + moments[1] + moments[2] + moments[3])};
}

template <class T>
void forward_row(const Rows<T>& rows, const Scores& scores, int64_t n) {
  const int64_t target = rows.target[n];
  if (target == rows.ignore_index) return scores.clear(n);
  const T* x = rows.row(n);
  const auto summarise = scores.with_entropy ? summarise_block<true, T> : summarise_block<false, T>;
  Summary row = summarise(x, std::min(kBlock, rows.vocab), rows.rate());
  for (int64_t start = kBlock; start < rows.vocab; start += kBlock) {
    row = row.merged(summarise(x + start, std::min(kBlock, rows.vocab - start), rows.rate()), rows.rate());
  }
  scores.set(n, row, rows.holds(target) ? load(x + target, 1, 0)[0] : NAN, rows.scale);
}

template <class T>
void backward_row(const Rows<T>& rows, const Upstream& upstream, T* dx, int64_t n) {
  const int64_t target = rows.target[n], vocab = rows.vocab;
  if (target == rows.ignore_index) return void(std::memset(dx, 0, vocab * sizeof(T)));
  const T* x = rows.row(n);
  const RowGradient g = upstream.row(n, rows.scale);
  const auto gradient = [g](Vec values) {
    const Vec u = floor_exponent((values - g.top) * g.rate - g.shift);
    return exp2_floored(u) * (g.base + g.slope * u);
  };
  // Read now, since dx may be x.
  const float picked = rows.holds(target) ? load(x + target, 1, 0)[0] : 0;
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + kLanes <= vocab; i += kLanes) store(dx + i, gradient(load(x + i)));
  if (i < vocab) store(dx + i, gradient(load(x + i, vocab - i, -kInfinity)), vocab - i);
  if (rows.holds(target)) store(dx + target, gradient(splat(picked)) + g.hit, 1);
}

template <class T, class Body>
void for_each_row(const Rows<T>& rows, [[maybe_unused]] int threads, Body body) {
  // Ignored rows cost nothing and come in runs, so threads take small shares as they go.
  [[maybe_unused]] const int64_t share = 1 + kThreadedLogits / rows.vocab;
#pragma omp parallel for schedule(dynamic, share) num_threads(std::max(threads, 1)) if (rows.count > share)
  for (int64_t n = 0; n < rows.count; ++n) body(n);
}

}  // namespace

template <Isa isa, class T>
void CpuRows<isa, T>::forward(const Rows<T>& rows, const Scores& scores, int threads) {
  for_each_row(rows, threads, [&](int64_t n) { forward_row(rows, scores, n); });
}

template <Isa isa, class T>
void CpuRows<isa, T>::backward(const Rows<T>& rows, const Upstream& upstream, T* dlogits, int threads) {
  for_each_row(rows, threads, [&](int64_t n) { backward_row(rows, upstream, dlogits + n * rows.vocab, n); });
}

template struct CpuRows<kIsa, float>;
template struct CpuRows<kIsa, BFloat16>;
template struct CpuRows<kIsa, Float16>;

}  // namespace opera
