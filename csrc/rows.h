// The arithmetic of log-softmax and gather on one row of logits x, shared by the CPU and CUDA kernels.
// Exponents are in base 2: t = (x - top) * rate, where rate = scale * log2(e).
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define OPERA_INLINE __host__ __device__ __forceinline__
#else
#define OPERA_INLINE inline __attribute__((always_inline))
#endif

namespace opera {

constexpr float kLog2E = 1.44269504088896341f;
constexpr float kLn2 = 0.693147180559945309f;

// Keeps -inf out of products with 2^t, which is zero long before. NaN stays NaN.
OPERA_INLINE float finite_exponent(float t) { return t < -1e4f ? -1e4f : t; }

// What is kept of a part of a row.
struct Summary {
  float top = -FLT_MAX;  // finite, so that x - top is not NaN where every x is -inf
  float total = 0;       // the sum of 2^t
  float moment = 0;      // the sum of t * 2^t

  OPERA_INLINE Summary raised_to(float new_top, float rate) const {
    const float drop = finite_exponent((top - new_top) * rate), factor = exp2f(drop);
    return {new_top, total * factor, (moment + drop * total) * factor};
  }

  OPERA_INLINE Summary merged(Summary other, float rate) const {
    const float new_top = fmaxf(top, other.top);
    const Summary a = raised_to(new_top, rate), b = other.raised_to(new_top, rate);
    return {new_top, a.total + b.total, a.moment + b.moment};
  }
};

// Logits [B, T, V] with contiguous rows, and a target for each of the N = B * T rows.
template <class T>
struct Rows {
  const T* logits;
  const int64_t* target;
  int64_t count, length, vocab;  // N, T, V
  int64_t stride_b, stride_t;
  int64_t ignore_index;
  float scale;

  OPERA_INLINE const T* row(int64_t n) const { return logits + n / length * stride_b + n % length * stride_t; }
  OPERA_INLINE bool holds(int64_t column) const { return 0 <= column && column < vocab; }
  OPERA_INLINE float rate() const { return scale * kLog2E; }
};

// The results of a forward pass, as opera_kernels/eager/rows.py describes them.
struct Scores {
  float* logp;
  float* entropy;
  float* normaliser;
  bool with_entropy;

  OPERA_INLINE void set(int64_t n, Summary row, float picked, float scale) const {
    const float logsum = logf(row.total);
    logp[n] = (picked - row.top) * scale - logsum;
    entropy[n] = with_entropy ? logsum - kLn2 * row.moment / row.total : 0;
    normaliser[2 * n] = row.top;
    normaliser[2 * n + 1] = logsum;
  }

  OPERA_INLINE void clear(int64_t n) const { logp[n] = entropy[n] = normaliser[2 * n] = normaliser[2 * n + 1] = 0; }
};

// With u = log2 p = (x - top) * rate - shift, a row's gradient is 2^u * (base + slope * u), plus `hit` at the target.
struct RowGradient {
  float top, rate, shift, base, slope, hit;

  OPERA_INLINE float at(float x, bool is_target) const {
    const float u = finite_exponent((x - top) * rate - shift);
    return exp2f(u) * (base + slope * u) + (is_target ? hit : 0);
  }
};

struct Upstream {
  const float* dlogp;
  const float* dentropy;  // null together with `entropy`
  const float* entropy;
  const float* normaliser;

  OPERA_INLINE RowGradient row(int64_t n, float scale) const {
    const float hit = dlogp[n] * scale, spread = dentropy ? dentropy[n] * scale : 0;
    const float base = -hit - (dentropy ? spread * entropy[n] : 0);
    return {normaliser[2 * n], scale * kLog2E, normaliser[2 * n + 1] * kLog2E, base, -spread * kLn2, hit};
  }
};

}  // namespace opera
