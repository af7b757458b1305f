// Stands in for csrc/cuda/token_logprobs.cu, for test_cuda_on_cpu.py.
#include "cuda/token_logprobs.cuh"

using namespace opera;

template <class T>
void both_passes(const Rows<T>& rows, const Scores& scores, const Upstream& upstream, T* dlogits) {
  launch(rows.count, kThreads, [&] { forward_kernel<true>(rows, scores); });
  launch(rows.count, kThreads, [&] { backward_kernel(rows, upstream, dlogits); });
}

extern "C" void run(int64_t itemsize, int64_t count, int64_t vocab, int64_t stride, void* logits, int64_t* target,
                    float* logp, float* entropy, float* normaliser, float* dlogp, float* dentropy, void* dlogits) {
  with_float_type(itemsize == 4 ? "torch.float32" : "torch.bfloat16", [&]<class T>(T) {
    if constexpr (!std::is_same_v<T, Float16>) {
      both_passes<T>({static_cast<T*>(logits), target, count, count, vocab, 0, stride, -100, 0.5f},
                     {logp, entropy, normaliser, true}, {dlogp, dentropy, entropy, normaliser},
                     static_cast<T*>(dlogits));
    }
  });
}
