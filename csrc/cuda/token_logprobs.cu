// Launches the kernels of token_logprobs.cuh in the caller's stream.
#include <cuda_runtime.h>

#include <climits>

#include "../token_logprobs.h"
#include "token_logprobs.cuh"

namespace opera {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

template <class Kernel, class T, class... Arguments>
void launch(Kernel kernel, int device, uintptr_t stream, const Rows<T>& rows, Arguments... arguments) {
  require(rows.count <= INT_MAX, "expected at most ", INT_MAX, " rows, got ", rows.count);
  check(cudaSetDevice(device));
  kernel<<<rows.count, kThreads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(rows, arguments...);
  check(cudaGetLastError());
}

}  // namespace

std::optional<std::string> cuda_obstacle() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, forward_kernel<false, float>);
  if (status == cudaSuccess) return std::nullopt;
  cudaGetLastError();  // or the next launch would report it
  return cudaGetErrorString(status);
}

template <class T>
void CudaRows<T>::forward(const Rows<T>& rows, const Scores& scores, int device, uintptr_t stream) {
  launch(scores.with_entropy ? forward_kernel<true, T> : forward_kernel<false, T>, device, stream, rows, scores);
}

template <class T>
void CudaRows<T>::backward(const Rows<T>& rows, const Upstream& upstream, T* dlogits, int device, uintptr_t stream) {
  launch(backward_kernel<T>, device, stream, rows, upstream, dlogits);
}

template struct CudaRows<float>;
template struct CudaRows<BFloat16>;
template struct CudaRows<Float16>;

}  // namespace opera
