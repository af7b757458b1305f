#include "linear_logprobs.h"

#include <algorithm>

#include "row_checks.h"

namespace opera {
namespace {

template <class T>
Head<T> checked_head(const Tensor& hidden, const Tensor& weight, const std::optional<Tensor>& bias,
                     const Tensor& target, std::optional<float> squash, float scale) {
  require(hidden.shape.size() == 2 && weight.shape.size() == 2 && hidden.numel() > 0 && weight.numel() > 0,
          "expected hidden [N, H] and weight [V, H], not empty, got ", hidden.shape, " and ", weight.shape);
  const int64_t count = hidden.shape[0], vocab = weight.shape[0], width = hidden.shape[1];
  return {hidden.expect<float>("hidden", "torch.float32", {count, width}, "cpu"),
          weight.expect<T>("weight", weight.dtype, {vocab, width}, "cpu"),
          bias ? bias->expect<float>("bias", "torch.float32", {vocab}, "cpu") : nullptr,
          target.expect<int64_t>("target", "torch.int64", {count}, "cpu"),
          count, vocab, width, squash, scale};
}

}  // namespace

void linear_logprobs_forward(const Tensor& hidden, const Tensor& weight, const std::optional<Tensor>& bias,
                             const Tensor& target, std::optional<float> squash, float scale, bool with_entropy,
                             const Tensor& logp, const Tensor& entropy, const Tensor& normaliser, int threads) {
  with_float_type(weight.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto head = checked_head<T>(hidden, weight, bias, target, squash, scale);
    const Scores scores = checked_scores(head.count, "cpu", logp, entropy, normaliser, with_entropy);
    with_isa([&](auto isa) { CpuHead<isa(), T>::forward(head, scores, std::max(threads, 1)); });
  });
}

void linear_logprobs_gradient(const Tensor& hidden, const Tensor& weight, const std::optional<Tensor>& bias,
                              const Tensor& target, std::optional<float> squash, float scale, const Tensor& dlogp,
                              const std::optional<Tensor>& dentropy, const std::optional<Tensor>& entropy,
                              const Tensor& normaliser, const Tensor& dx, int threads) {
  with_float_type(weight.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto head = checked_head<T>(hidden, weight, bias, target, squash, scale);
    const Upstream upstream = checked_upstream(head.count, "cpu", dlogp, dentropy, entropy, normaliser);
    float* out = dx.expect<float>("dx", "torch.float32", {head.vocab, head.padded_count()}, "cpu");
    with_isa([&](auto isa) { CpuHead<isa(), T>::gradient(head, upstream, out, std::max(threads, 1)); });
  });
}

}  // namespace opera
