// Log-softmax and gather with entropy, forward and backward.
#pragma once

#include <optional>

#include "isa.h"
#include "rows.h"
#include "tensor.h"

namespace opera {

// These check their arguments, then run on the logits' device: on `threads` threads, or in the CUDA stream `stream`.
void token_logprobs_forward(const Tensor& logits, const Tensor& target, float scale, int64_t ignore_index,
                            bool with_entropy, const Tensor& logp, const Tensor& entropy, const Tensor& normaliser,
                            int threads, uintptr_t stream);

// `dlogits` may be the logits' own memory.
void token_logprobs_backward(const Tensor& logits, const Tensor& target, float scale, int64_t ignore_index,
                             const Tensor& dlogp, const std::optional<Tensor>& dentropy,
                             const std::optional<Tensor>& entropy, const Tensor& normaliser, const Tensor& dlogits,
                             int threads, uintptr_t stream);

// Why the CUDA kernels cannot run on the current device, or nothing if they can.
std::optional<std::string> cuda_obstacle();

template <Isa isa, class T>
struct CpuRows {
  static void forward(const Rows<T>& rows, const Scores& scores, int threads);
  static void backward(const Rows<T>& rows, const Upstream& upstream, T* dlogits, int threads);
};

template <class T>
struct CudaRows {
  static void forward(const Rows<T>& rows, const Scores& scores, int device, uintptr_t stream);
  static void backward(const Rows<T>& rows, const Upstream& upstream, T* dlogits, int device, uintptr_t stream);
};

}  // namespace opera
