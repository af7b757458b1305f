// An LM head on the CPU whose logits stay in the L1 cache.
#pragma once

#include <optional>

#include "isa.h"
#include "rows.h"
#include "tensor.h"

namespace opera {

// Logits are x * scale, where x = hidden @ weight.T + bias, or tanh(that * squash) if there is a squash.
// Every row counts: the caller leaves ignored ones out. `hidden` and `bias` are float32.
void linear_logprobs_forward(const Tensor& hidden, const Tensor& weight, const std::optional<Tensor>& bias,
                             const Tensor& target, std::optional<float> squash, float scale, bool with_entropy,
                             const Tensor& logp, const Tensor& entropy, const Tensor& normaliser, int threads);

// Writes the gradient of hidden @ weight.T + bias, transposed, to `dx` [V, N rounded up to a multiple of kPadding].
void linear_logprobs_gradient(const Tensor& hidden, const Tensor& weight, const std::optional<Tensor>& bias,
                              const Tensor& target, std::optional<float> squash, float scale, const Tensor& dlogp,
                              const std::optional<Tensor>& dentropy, const std::optional<Tensor>& entropy,
                              const Tensor& normaliser, const Tensor& dx, int threads);

// Whole panels in every instruction set.
constexpr int64_t kPadding = 48;

template <class T>
struct Head {
  const float* hidden;
  const T* weight;
  const float* bias;  // or null
  const int64_t* target;
  int64_t count, vocab, width;  // N, V, H
  std::optional<float> squash;
  float scale;

  int64_t padded_count() const { return (count + kPadding - 1) / kPadding * kPadding; }
};

template <Isa isa, class T>
struct CpuHead {
  static void forward(const Head<T>& head, const Scores& scores, int threads);
  static void gradient(const Head<T>& head, const Upstream& upstream, float* dx, int threads);
};

}  // namespace opera
