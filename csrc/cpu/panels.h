// Matrix products on panels, for kernels that go on to take a softmax along each row.
//
// A panel's rows lie along the lanes of its kWide vectors. So the softmax needs no sum across lanes, and the other
// factor of a product is broadcast as it lies in memory, with no transposition.
#pragma once

#include <algorithm>
#include <vector>

#include "../rows.h"
#include "simd.h"

namespace opera {
namespace {

// Vectors in a panel: with four broadcast values, twelve sums fill AVX2's sixteen registers exactly.
constexpr int kWide = 3;
constexpr int kRows = kWide * kLanes;
// The broadcast factor is handled in multiples of this.
constexpr int kStep = 8;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Vectors of zeros, aligned for the instruction set.
struct Buffer {
  struct alignas(sizeof(Vec)) Item {
    Vec value;
  };
  std::vector<Item> items;

  explicit Buffer(int64_t vectors) : items(vectors) {}
  Vec* vectors() { return &items[0].value; }
  void clear() { std::memset(items.data(), 0, items.size() * sizeof(Item)); }
};

// Calls body(n) with a compile-time n = min(count, kWide).
template <class Body>
OPERA_INLINE void with_vectors(int64_t count, Body body) {
  static_assert(kWide == 3);
  if (count >= 3) return body(std::integral_constant<int, 3>{});
  if (count == 2) return body(std::integral_constant<int, 2>{});
  body(std::integral_constant<int, 1>{});
}

// For each m < count, a multiple of kStep, and n < N, calls finish(m, n, sum) with the sum over k < depth of
// a[m * stride_m + k * stride_k] * b[k * stride_b + n].
template <int N, class Finish>
__attribute__((noinline)) void product(const float* a, int64_t stride_m, int64_t stride_k, const Vec* b,
                                       int64_t stride_b, int64_t count, int64_t depth, Finish finish) {
  // Enough sums to keep two FMA units busy, and no more than the registers hold.
  constexpr int M = N == 1 || kIsa == Isa::avx512 ? kStep : kStep / 2;
  for (int64_t first = 0; first < count; first += M) {
    Vec sums[M][N] = {};
#pragma GCC unroll 4
    for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 8
      for (int m = 0; m < M; ++m) {
        const Vec factor = splat(a[(first + m) * stride_m + k * stride_k]);
#pragma GCC unroll 3
        for (int n = 0; n < N; ++n) sums[m][n] += factor * b[k * stride_b + n];
      }
    }
#pragma GCC unroll 8
    for (int m = 0; m < M; ++m) {
#pragma GCC unroll 3
      for (int n = 0; n < N; ++n) finish(first + m, n, sums[m][n]);
    }
  }
}

inline Vec tanh(Vec x) {
  const Vec z = x * x, size = max(x, -x), decay = exp2(size * (-2 * kLog2E));
  // Near zero 1 - decay cancels, and the soft cap would magnify the loss.
  const Vec series = x + x * z * (-1.0f / 3 + z * (2.0f / 15 + z * (-17.0f / 315 + z * (62.0f / 2835))));
  const Vec ratio = (1.0f - decay) / (1.0f + decay);
  return size < 0.3f ? series : x < 0.0f ? -ratio : ratio;
}

}  // namespace
}  // namespace opera
