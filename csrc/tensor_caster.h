// Lets a bound function take a torch tensor as an opera::Tensor.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "tensor.h"

template <>
struct pybind11::detail::type_caster<opera::Tensor> {
  PYBIND11_TYPE_CASTER(opera::Tensor, const_name("torch.Tensor"));

  bool load(handle tensor, bool) {
    if (!isinstance(tensor, module_::import("torch").attr("Tensor"))) return false;
    value.dtype = str(tensor.attr("dtype"));
    value.device = str(tensor.attr("device"));
    opera::require(value.device == "cpu" || value.device.rfind("cuda:", 0) == 0,
                   "expected a tensor on the CPU or a CUDA device, got ", value.device);
    value.shape = tensor.attr("shape").cast<opera::Shape>();
    value.stride = tensor.attr("stride")().cast<opera::Shape>();
    value.data = reinterpret_cast<void*>(tensor.attr("data_ptr")().cast<uintptr_t>());
    if (value.numel() > 0) check_storage(tensor);
    return true;
  }

  // A tensor keeps its shape when its storage is freed or shrunk, as sharding libraries do between uses.
  void check_storage(handle tensor) const {
    int64_t last = tensor.attr("storage_offset")().cast<int64_t>();
    for (size_t axis = 0; axis < value.shape.size(); ++axis) last += (value.shape[axis] - 1) * value.stride[axis];
    const auto needed = (last + 1) * tensor.attr("element_size")().cast<int64_t>();
    const auto held = value.data ? tensor.attr("untyped_storage")().attr("nbytes")().cast<int64_t>() : 0;
    opera::require(needed <= held, "expected a tensor of shape ", value.shape, " to have ", needed,
                   " bytes of storage, got ", held);
  }
};
