// Float vectors as wide as the instruction set that this copy is compiled for.
//
// `Vec` is a GCC and Clang vector: arithmetic, comparisons, ?: and [] work on it, with scalars too, and a * b + c
// becomes one fused instruction. Intrinsics appear only where compilers do not find the instruction themselves.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

#include "../isa.h"
#include "../tensor.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace opera {
// Each copy has its own, or the linker would be free to run AVX-512 code on any processor.
namespace {

constexpr Isa kIsa = Isa::OPERA_ISA;
constexpr int kLanes = kIsa == Isa::avx512 ? 16 : kIsa == Isa::avx2 ? 8 : 4;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfBits = uint16_t __attribute__((vector_size(2 * kLanes)));

// The intrinsic of this name at the width of a Vec.
#if defined(__AVX512F__)
#define OPERA_INTRINSIC(name) _mm512_##name
using HalfRegister = __m256i;
#elif defined(__AVX2__)
#define OPERA_INTRINSIC(name) _mm256_##name
using HalfRegister = __m128i;
#endif

template <class V>
inline V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
inline void write(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

inline Vec splat(float value) { return value - Vec{}; }

// `b` wherever either is NaN.
inline Vec max(Vec a, Vec b) {
#ifdef OPERA_INTRINSIC
  return OPERA_INTRINSIC(max_ps)(a, b);
#else
  return a > b ? a : b;
#endif
}

inline float reduce_max(Vec v) {
  float top = v[0];
  for (int lane = 1; lane < kLanes; ++lane) top = v[lane] > top ? v[lane] : top;
  return top;
}

inline float reduce_sum(Vec v) {
  float total = v[0];
  for (int lane = 1; lane < kLanes; ++lane) total += v[lane];
  return total;
}

// Raises t to where `exp2_floored` gives exactly 0. That also makes -inf safe to multiply by the result.
inline Vec floor_exponent(Vec t) { return max(splat(-127.0f), t); }

// 2^t for -127 <= t < 127, within 3e-7 of the value. It is exact at 0, and keeps NaN.
inline Vec exp2_floored(Vec t) {
  // Adding 1.5 * 2^23 rounds t, and leaves the result's biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Vec rounded = t + kRounder;
  const Vec f = t - (rounded - kRounder);
  const Vec power =
      1.0f + f * (0.693146978f + f * (0.240222420f + f * (0.055507338f + f * (0.009671518f + f * 0.001326474f))));
  return power * Vec(Bits(rounded) << 23);
}

inline Vec exp2(Vec t) { return exp2_floored(floor_exponent(t)); }

inline Bits load_bits(const void* from) {
#ifdef OPERA_INTRINSIC
  return Bits(OPERA_INTRINSIC(cvtepu16_epi32)(read<HalfRegister>(from)));
#else
  return __builtin_convertvector(read<HalfBits>(from), Bits);
#endif
}

inline void store_bits(void* to, Bits bits) { write(to, __builtin_convertvector(bits, HalfBits)); }

// Loads and stores move kLanes values and need no alignment. Stores round to the nearest, ties to even.
inline Vec load(const float* from) { return read<Vec>(from); }

inline void store(float* to, Vec v) { write(to, v); }

inline Vec load(const BFloat16* from) { return Vec(load_bits(from) << 16); }

inline void store(BFloat16* to, Vec v) {
  const Bits bits = Bits(v);
  store_bits(to, v == v ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Bits{} + 0x7fc0);
}

inline Vec load(const Float16* from) {
#ifdef OPERA_INTRINSIC
  return OPERA_INTRINSIC(cvtph_ps)(read<HalfRegister>(from));
#else
  const Bits bits = load_bits(from), size = bits & 0x7fff;
  const Bits rebiased = Bits(Vec(size << 13) * 0x1p112f);
  return Vec((size >= 0x7c00 ? rebiased | 0x7f800000 : rebiased) | (bits & 0x8000) << 16);
#endif
}

inline void store(Float16* to, Vec v) {
#ifdef OPERA_INTRINSIC
  write(to, OPERA_INTRINSIC(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT));
#else
  const Bits size = Bits(v) & 0x7fffffff;
  const Bits subnormal = Bits(Vec(size) + 0.5f) - Bits(splat(0.5f));  // the sum's last bit is worth 2^-24
  const Bits normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits beyond = v == v ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  const Bits rounded = Vec(size) < 0x1p-14f ? subnormal : Vec(size) < 0x1p16f ? normal : beyond;
  store_bits(to, rounded | (Bits(v) >> 16 & 0x8000));
#endif
}

// The first `count` <= kLanes values, then `fill`. Nothing beyond them is read.
template <class T>
inline Vec load(const T* from, int64_t count, float fill) {
  T part[kLanes];
  store(part, splat(fill));
  std::memcpy(part, from, count * sizeof(T));
  return load(part);
}

template <class T>
inline void store(T* to, Vec v, int64_t count) {
  T part[kLanes];
  store(part, v);
  std::memcpy(to, part, count * sizeof(T));
}

}  // namespace
}  // namespace opera
