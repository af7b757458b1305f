// The arithmetic between a panel and a block. Scores are in base 2.
//
// A panel's rows lie along the lanes of its N vectors: its queries are [D][kWide] vectors, and its scores are
// [keys][kWide]. So the softmax needs no sum across lanes, and keys and values are broadcast with no transposition.
#pragma once

#include "../rows.h"
#include "tree_tiles.h"

namespace opera {
namespace {

// The maximum of a row that has seen nothing yet. It is finite, so that 2^(-inf - kFloor) is 0.
constexpr float kFloor = -1e30f;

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

// scores[c] = heads[c] . columns, for the keys of a span.
template <int N>
void dot_products(Matrix& heads, Span span, const Vec* columns, Vec* scores) {
  product<N>(heads[span.start], heads.stride, 1, columns, kWide, span.stop - span.start, heads.size,
             [to = scores + span.start * kWide](int64_t c, int n, Vec sum) { to[c * kWide + n] = sum; });
}

// columns += the sum of heads[c] * weights[c] over the keys of a span.
template <int N>
void add_weighted(Matrix& heads, Span span, const Vec* weights, Vec* columns) {
  product<N>(heads[span.start], 1, heads.stride, weights + span.start * kWide, kWide, heads.width,
             span.stop - span.start, [columns](int64_t d, int n, Vec sum) { columns[d * kWide + n] += sum; });
}

inline Vec tanh(Vec x) {
  const Vec z = x * x, size = max(x, -x), decay = exp2(size * (-2 * kLog2E));
  // Near zero 1 - decay cancels, and the soft cap would magnify the loss.
  const Vec series = x + x * z * (-1.0f / 3 + z * (2.0f / 15 + z * (-17.0f / 315 + z * (62.0f / 2835))));
  const Vec ratio = (1.0f - decay) / (1.0f + decay);
  return size < 0.3f ? series : x < 0.0f ? -ratio : ratio;
}

// Applies the soft cap to `scores`, and its slope to `dscores` if there are any.
template <int N>
void cap(float softcap, Span span, Vec* scores, Vec* dscores) {
  const float limit = softcap * kLog2E, inverse = 1 / limit;
  for (int c = span.start; c < span.stop; ++c) {
    for (int n = 0; n < N; ++n) {
      const Vec share = tanh(scores[c * kWide + n] * inverse);
      scores[c * kWide + n] = share * limit;
      if (dscores) dscores[c * kWide + n] *= 1.0f - share * share;
    }
  }
}

template <int N>
void hide(const Panel& panel, const Block& block, Span span, Vec* scores) {
  for (int c = span.masked; c < span.stop; ++c) {
    const int32_t index = block.index[c], end = block.end[c], position = block.position[c];
    for (int n = 0; n < N; ++n) {
      const auto sees = (index <= panel.token[n]) & (panel.token[n] < end) & (panel.horizon[n] <= position);
      scores[c * kWide + n] = sees ? scores[c * kWide + n] : splat(-kInfinity);
    }
  }
}

// columns[d][r] = rows[r][d] * factor
inline void to_columns(Matrix& rows, float factor, Vec* columns) {
  const int64_t stride = rows.stride, size = rows.size;
  for (int n = 0; n < kWide; ++n) {
    const float* from = rows[n * kLanes];
    for (int64_t d = 0; d < size; ++d) {
      Vec column;
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) column[lane] = from[lane * stride + d];
      columns[d * kWide + n] = column * factor;
    }
  }
}

// rows[r][d] = columns[d][r] * factor[r]
inline void to_rows(const Vec* columns, const Vec* factor, Matrix& rows) {
  const int64_t stride = rows.stride, size = rows.size;
  for (int n = 0; n < kWide; ++n) {
    float* to = rows[n * kLanes];
    for (int64_t d = 0; d < size; ++d) {
      const Vec column = columns[d * kWide + n] * factor[n];
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) to[lane * stride + d] = column[lane];
    }
  }
}

}  // namespace
}  // namespace opera
