#include "token_logprobs.h"

#include "row_checks.h"

namespace opera {
namespace {

template <class T>
Rows<T> checked_rows(const Tensor& logits, const Tensor& target, float scale, int64_t ignore_index) {
  const Shape &shape = logits.shape, &stride = logits.stride;
  require(shape.size() == 3 && logits.numel() > 0, "expected logits of shape [B, T, V], not empty, got ", shape);
  require(stride[2] == 1 || shape[2] == 1, "expected logits with contiguous rows, got strides ", stride);
#ifndef OPERA_CUDA
  require(logits.device == "cpu", "expected logits on the CPU, since this build has no CUDA, got ", logits.device);
#endif
  const int64_t count = shape[0] * shape[1];
  const auto* ids = target.expect<int64_t>("target", "torch.int64", {count}, logits.device);
  const auto* data = static_cast<const T*>(logits.data);
  return {data, ids, count, shape[1], shape[2], stride[0], stride[1], ignore_index, scale};
}

[[maybe_unused]] int cuda_index(const Tensor& tensor) { return std::stoi(tensor.device.substr(sizeof "cuda")); }

}  // namespace

void token_logprobs_forward(const Tensor& logits, const Tensor& target, float scale, int64_t ignore_index,
                            bool with_entropy, const Tensor& logp, const Tensor& entropy, const Tensor& normaliser,
                            int threads, [[maybe_unused]] uintptr_t stream) {
  with_float_type(logits.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto rows = checked_rows<T>(logits, target, scale, ignore_index);
    const Scores scores = checked_scores(rows.count, logits.device, logp, entropy, normaliser, with_entropy);
#ifdef OPERA_CUDA
    if (logits.device != "cpu") return CudaRows<T>::forward(rows, scores, cuda_index(logits), stream);
#endif
    with_isa([&](auto isa) { CpuRows<isa(), T>::forward(rows, scores, threads); });
  });
}

void token_logprobs_backward(const Tensor& logits, const Tensor& target, float scale, int64_t ignore_index,
                             const Tensor& dlogp, const std::optional<Tensor>& dentropy,
                             const std::optional<Tensor>& entropy, const Tensor& normaliser, const Tensor& dlogits,
                             int threads, [[maybe_unused]] uintptr_t stream) {
  with_float_type(logits.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto rows = checked_rows<T>(logits, target, scale, ignore_index);
    const Upstream upstream = checked_upstream(rows.count, logits.device, dlogp, dentropy, entropy, normaliser);
    T* out = dlogits.expect<T>("dlogits", logits.dtype, {rows.count, rows.vocab}, logits.device);
#ifdef OPERA_CUDA
    if (logits.device != "cpu") return CudaRows<T>::backward(rows, upstream, out, cuda_index(logits), stream);
#endif
    with_isa([&](auto isa) { CpuRows<isa(), T>::backward(rows, upstream, out, threads); });
  });
}

#ifndef OPERA_CUDA
std::optional<std::string> cuda_obstacle() { return "the extension was built without CUDA"; }
#endif

}  // namespace opera
