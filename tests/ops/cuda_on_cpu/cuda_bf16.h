// Just enough of CUDA to run a block of csrc/cuda/token_logprobs.cuh on the CPU, each thread as a std::thread.
#pragma once

#include <barrier>
#include <bit>
#include <cstdint>
#include <deque>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static

inline thread_local struct {
  unsigned x;
} threadIdx, blockIdx;

inline std::deque<std::barrier<>> barriers;  // one for each warp, then the block's

inline void __syncthreads() { barriers.back().arrive_and_wait(); }

inline float __shfl_xor_sync(unsigned, float mine, int distance) {
  static float lanes[1024];
  lanes[threadIdx.x] = mine;
  barriers[threadIdx.x / 32].arrive_and_wait();
  const float theirs = lanes[threadIdx.x ^ distance];
  barriers[threadIdx.x / 32].arrive_and_wait();
  return theirs;
}

template <class Kernel>
void launch(unsigned blocks, unsigned threads, Kernel kernel) {
  for (unsigned block = 0; block < blocks; ++block) {
    barriers.clear();
    for (unsigned warp = 0; warp < threads / 32; ++warp) barriers.emplace_back(32);
    barriers.emplace_back(threads);
    std::vector<std::jthread> running;
    for (unsigned thread = 0; thread < threads; ++thread) {
      running.emplace_back([=] { blockIdx.x = block, threadIdx.x = thread, kernel(); });
    }
  }
}

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

inline void __stwb(uint4* to, uint4 value) { *to = value; }

inline uint16_t __ushort_as_bfloat16(uint16_t bits) { return bits; }
inline uint16_t __bfloat16_as_ushort(uint16_t bits) { return bits; }
inline float __bfloat162float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
inline uint16_t __float2bfloat16_rn(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
}
