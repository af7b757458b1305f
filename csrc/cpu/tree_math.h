// The arithmetic between a panel and a block. Scores are in base 2.
//
// N of the panel's vectors are in use. Its queries, as columns, are [D][kWide] vectors, and its scores [keys][kWide].
#pragma once

#include "tree_tiles.h"

namespace opera {
namespace {

// The maximum of a row that has seen nothing yet. It is finite, so that 2^(-inf - kFloor) is 0.
constexpr float kFloor = -1e30f;

// scores[c] = heads[c] . columns, for the keys of a span.
template <int N>
void dot_products(Matrix& heads, Span span, const Vec* columns, Vec* scores) {
  product<N>(heads[span.start], heads.stride, 1, columns, kWide, span.stop - span.start, heads.size,
             [to = scores + span.start * kWide](int64_t c, int n, Vec sum) { to[c * kWide + n] = sum; });
}

// Calls finish(d, n, sum) with each vector of the sum of heads[c] * weights[c] over the keys of a span.
template <int N, class Finish>
void weighted_sum(Matrix& heads, Span span, const Vec* weights, Finish finish) {
  product<N>(heads[span.start], 1, heads.stride, weights + span.start * kWide, kWide, heads.width,
             span.stop - span.start, finish);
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

// to[j][i] = from[i][j] * factor, in squares of four, which every instruction set shuffles within a register.
inline void transpose(const float* from, int64_t from_stride, int64_t is, int64_t js, float factor, float* to,
                      int64_t to_stride) {
  using Quad = float __attribute__((vector_size(16)));
  const auto low = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; };
  for (int64_t i = 0; i < is; i += 4) {
    for (int64_t j = 0; j < js; j += 4) {
      const auto row = [&](int k) { return read<Quad>(from + (i + k) * from_stride + j) * factor; };
      const Quad a = low(row(0), row(2)), b = low(row(1), row(3)), c = high(row(0), row(2)), d = high(row(1), row(3));
      const Quad columns[] = {low(a, b), high(a, b), low(c, d), high(c, d)};
      for (int k = 0; k < 4; ++k) write(to + (j + k) * to_stride + i, columns[k]);
    }
  }
}

inline void to_columns(Matrix& rows, float factor, Buffer& columns) {
  transpose(rows[0], rows.stride, kRows, rows.width, factor, reinterpret_cast<float*>(columns.vectors()), kRows);
}

inline void to_rows(Buffer& columns, Matrix& rows) {
  transpose(reinterpret_cast<float*>(columns.vectors()), kRows, rows.width, kRows, 1, rows[0], rows.stride);
}

}  // namespace
}  // namespace opera
