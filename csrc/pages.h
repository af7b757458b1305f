#pragma once

#include "tensor.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace opera {

// Asks Linux to back a fresh, contiguous result with 2 MiB pages. Faulting in 4 KiB at a time takes longer than
// computing a gradient does. It is only advice, so failure is no error.
inline void prefer_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  if (tensor.device != "cpu" || !tensor.is_contiguous()) return;
  with_float_type(tensor.dtype, [&](auto zero) {
    constexpr uintptr_t kPage = 2 << 20;
    const auto start = reinterpret_cast<uintptr_t>(tensor.data);
    const uintptr_t first = (start + kPage - 1) / kPage, last = (start + tensor.numel() * sizeof zero) / kPage;
    if (first < last) madvise(reinterpret_cast<void*>(first * kPage), (last - first) * kPage, MADV_HUGEPAGE);
  });
#endif
}

}  // namespace opera
