#include "isa.h"

#include <algorithm>
#include <atomic>

#include "tensor.h"

namespace opera {
namespace {

std::atomic<Isa> chosen{static_cast<Isa>(instruction_sets().size() - 1)};

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names{"portable"};
#ifdef OPERA_X86
  __builtin_cpu_init();
  // Every processor with AVX2 also has F16C, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return names;
  names.push_back("avx2");
  if (__builtin_cpu_supports("avx512f")) names.push_back("avx512");
#endif
  return names;
}

std::string instruction_set() { return instruction_sets()[static_cast<size_t>(current_isa())]; }

void use_instruction_set(const std::string& name) {
  const auto names = instruction_sets();
  const auto found = std::find(names.begin(), names.end(), name);
  require(found != names.end(), "expected an instruction set up to ", names.back(), ", got ", name);
  chosen = static_cast<Isa>(found - names.begin());
}

Isa current_isa() { return chosen; }

}  // namespace opera
