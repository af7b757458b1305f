// Turns the per-row tensors of `count` rows on `device` into checked pointers.
#pragma once

#include <optional>

#include "rows.h"
#include "tensor.h"

namespace opera {

inline Scores checked_scores(int64_t count, const std::string& device, const Tensor& logp, const Tensor& entropy,
                             const Tensor& normaliser, bool with_entropy) {
  return {logp.expect<float>("logp", "torch.float32", {count}, device),
          entropy.expect<float>("entropy", "torch.float32", {count}, device),
          normaliser.expect<float>("normaliser", "torch.float32", {count, 2}, device), with_entropy};
}

inline Upstream checked_upstream(int64_t count, const std::string& device, const Tensor& dlogp,
                                 const std::optional<Tensor>& dentropy, const std::optional<Tensor>& entropy,
                                 const Tensor& normaliser) {
  require(dentropy.has_value() == entropy.has_value(), "expected both of dentropy and entropy or neither, got one");
  return {dlogp.expect<float>("dlogp", "torch.float32", {count}, device),
          dentropy ? dentropy->expect<float>("dentropy", "torch.float32", {count}, device) : nullptr,
          entropy ? entropy->expect<float>("entropy", "torch.float32", {count}, device) : nullptr,
          normaliser.expect<float>("normaliser", "torch.float32", {count, 2}, device)};
}

}  // namespace opera
