// Every source in cpu/ is compiled once for each instruction set. This picks among the copies at run time.
#pragma once

#include <string>
#include <type_traits>
#include <vector>

namespace opera {

enum class Isa { portable, avx2, avx512 };

// The instruction sets that this processor runs, from the slowest to the fastest.
std::vector<std::string> instruction_sets();
// The one in use: the fastest, unless `use_instruction_set` has named another.
std::string instruction_set();
void use_instruction_set(const std::string& name);

Isa current_isa();

// Calls `body` with the instruction set in use as a compile-time constant: with_isa([&](auto isa) { f<isa()>(); }).
template <class Body>
void with_isa(Body body) {
#ifdef OPERA_X86
  if (current_isa() == Isa::avx512) return body(std::integral_constant<Isa, Isa::avx512>{});
  if (current_isa() == Isa::avx2) return body(std::integral_constant<Isa, Isa::avx2>{});
#endif
  body(std::integral_constant<Isa, Isa::portable>{});
}

}  // namespace opera
