// Declared only: the float16 kernels differ from the bfloat16 ones in nothing but these, and are not run on the CPU.
#pragma once

#include <cstdint>

uint16_t __ushort_as_half(uint16_t);
uint16_t __half_as_ushort(uint16_t);
float __half2float(uint16_t);
uint16_t __float2half_rn(float);
