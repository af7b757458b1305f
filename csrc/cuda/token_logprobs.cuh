// Log-softmax and gather in CUDA. One block owns a row and reads it once, in aligned 16-byte packs. Each thread keeps a
// running summary; these are merged within warps by shuffles, then across warps, always in the same order.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "../rows.h"
#include "../tensor.h"

namespace opera {

constexpr int kThreads = 512;
constexpr int kWarp = 32;
// Packs that a thread requests before it uses the first, to cover the latency of memory.
constexpr int kInFlight = 4;

__device__ inline float widen(float x) { return x; }
__device__ inline float widen(BFloat16 x) { return __bfloat162float(__ushort_as_bfloat16(x.bits)); }
__device__ inline float widen(Float16 x) { return __half2float(__ushort_as_half(x.bits)); }
__device__ inline void narrow(float x, float& to) { to = x; }
__device__ inline void narrow(float x, BFloat16& to) { to.bits = __bfloat16_as_ushort(__float2bfloat16_rn(x)); }
__device__ inline void narrow(float x, Float16& to) { to.bits = __half_as_ushort(__float2half_rn(x)); }

template <class T>
struct alignas(16) Pack {
  static constexpr int kSize = 16 / sizeof(T);
  T values[kSize];
};

// One 16-byte store. The compiler would split a plain assignment.
template <class T>
__device__ void store_pack(T* to, Pack<T> pack) {
  uint4 bits;
  memcpy(&bits, &pack, sizeof bits);
  __stwb(reinterpret_cast<uint4*>(to), bits);
}

// A row is `head` single values, then `packs` aligned packs, then single values from `tail` on.
template <class T>
struct Split {
  int64_t head, packs, tail;

  __device__ Split(const T* x, int64_t vocab) {
    const int64_t to_boundary = (0 - reinterpret_cast<uintptr_t>(x)) % 16 / sizeof(T);
    head = to_boundary < vocab ? to_boundary : vocab;
    packs = (vocab - head) / Pack<T>::kSize;
    tail = head + packs * Pack<T>::kSize;
  }
};

template <bool with_entropy, int count, class T>
__device__ Summary absorb(Summary summary, const T (&values)[count], float rate) {
  float top = summary.top;
#pragma unroll
  for (int i = 0; i < count; ++i) top = fmaxf(top, widen(values[i]));
  if (top > summary.top) summary = summary.raised_to(top, rate);
#pragma unroll
  for (int i = 0; i < count; ++i) {
    const float t = (widen(values[i]) - top) * rate, power = exp2f(t);
    summary.total += power;
    if (with_entropy) summary.moment += finite_exponent(t) * power;
  }
  return summary;
}

__device__ inline Summary merge_warp(Summary mine, float rate) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const Summary theirs{__shfl_xor_sync(~0u, mine.top, distance), __shfl_xor_sync(~0u, mine.total, distance),
                         __shfl_xor_sync(~0u, mine.moment, distance)};
    mine = mine.merged(theirs, rate);
  }
  return mine;
}

// The summary of the whole block, in the first warp.
__device__ inline Summary merge_block(Summary mine, float rate) {
  constexpr int kWarps = kThreads / kWarp;
  __shared__ float tops[kWarps], totals[kWarps], moments[kWarps];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  mine = merge_warp(mine, rate);
  if (lane == 0) tops[warp] = mine.top, totals[warp] = mine.total, moments[warp] = mine.moment;
  __syncthreads();
  if (warp > 0) return mine;
  return merge_warp(lane < kWarps ? Summary{tops[lane], totals[lane], moments[lane]} : Summary{}, rate);
}

// Calls visit(p, packs[p]) on this thread's share of the packs.
template <class T, class Visit>
__device__ void for_each_pack(const Pack<T>* packs, int64_t count, Visit visit) {
  int64_t p = threadIdx.x;
  for (; p + (kInFlight - 1) * kThreads < count; p += kInFlight * kThreads) {
    Pack<T> loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) loaded[i] = packs[p + i * kThreads];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) visit(p + i * kThreads, loaded[i]);
  }
  for (; p < count; p += kThreads) visit(p, packs[p]);
}

template <bool with_entropy, class T>
__global__ void __launch_bounds__(kThreads) forward_kernel(Rows<T> rows, Scores scores) {
  const int64_t n = blockIdx.x, target = rows.target[n];
  if (target == rows.ignore_index) {
    if (threadIdx.x == 0) scores.clear(n);
    return;
  }
  const T* x = rows.row(n);
  const Split<T> split(x, rows.vocab);
  const float rate = rows.rate();
  Summary mine;
  for_each_pack(reinterpret_cast<const Pack<T>*>(x + split.head), split.packs,
                [&](int64_t, Pack<T> pack) { mine = absorb<with_entropy>(mine, pack.values, rate); });
  const auto single = [&](int64_t i) { mine = absorb<with_entropy, 1, T>(mine, {x[i]}, rate); };
  if (threadIdx.x < split.head) single(threadIdx.x);
  if (split.tail + threadIdx.x < rows.vocab) single(split.tail + threadIdx.x);
  const Summary row = merge_block(mine, rate);
  if (threadIdx.x == 0) scores.set(n, row, rows.holds(target) ? widen(x[target]) : NAN, rows.scale);
}

template <class T>
__global__ void __launch_bounds__(kThreads) backward_kernel(Rows<T> rows, Upstream upstream, T* dlogits) {
  const int64_t n = blockIdx.x, target = rows.target[n];
  const T* x = rows.row(n);
  T* dx = dlogits + n * rows.vocab;
  if (target == rows.ignore_index) {
    for (int64_t i = threadIdx.x; i < rows.vocab; i += kThreads) narrow(0.0f, dx[i]);
    return;
  }
  const RowGradient gradient = upstream.row(n, rows.scale);
  const auto singles = [&](int64_t start, int64_t end) {
    for (int64_t i = start + threadIdx.x; i < end; i += kThreads) narrow(gradient.at(widen(x[i]), i == target), dx[i]);
  };
  // Packs need both rows to meet a 16-byte boundary at the same column.
  if ((reinterpret_cast<uintptr_t>(x) ^ reinterpret_cast<uintptr_t>(dx)) % 16) return singles(0, rows.vocab);
  const Split<T> split(x, rows.vocab);
  for_each_pack(reinterpret_cast<const Pack<T>*>(x + split.head), split.packs, [&](int64_t p, Pack<T> pack) {
    const int64_t first = split.head + p * Pack<T>::kSize;
    const int hit = first <= target && target < first + Pack<T>::kSize ? static_cast<int>(target - first) : -1;
#pragma unroll
    for (int i = 0; i < Pack<T>::kSize; ++i) narrow(gradient.at(widen(pack.values[i]), i == hit), pack.values[i]);
    store_pack(dx + first, pack);
  });
  singles(0, split.head);
  singles(split.tail, rows.vocab);
}

}  // namespace opera
