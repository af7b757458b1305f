// The module opera_kernels._C. Its types are in opera_kernels/_C.pyi.
#include "isa.h"
#include "linear_logprobs.h"
#include "pages.h"
#include "tensor_caster.h"
#include "token_logprobs.h"
#include "tree_attention.h"

PYBIND11_MODULE(_C, module) {
  using namespace opera;
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;

  module.attr("PADDING") = kPadding;
  module.def("instruction_sets", instruction_sets);
  module.def("instruction_set", instruction_set);
  module.def("use_instruction_set", use_instruction_set);
  module.def("cuda_obstacle", cuda_obstacle);
  module.def("prefer_huge_pages", prefer_huge_pages);
  module.def("token_logprobs_forward", token_logprobs_forward, without_gil);
  module.def("token_logprobs_backward", token_logprobs_backward, without_gil);
  module.def("linear_logprobs_forward", linear_logprobs_forward, without_gil);
  module.def("linear_logprobs_gradient", linear_logprobs_gradient, without_gil);
  module.def("tree_attention_forward", tree_attention_forward, without_gil);
  module.def("tree_attention_backward", tree_attention_backward, without_gil);
}
