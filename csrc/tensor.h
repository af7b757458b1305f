// A borrowed view of a torch tensor. The extension does not link against torch, so one build serves every version.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace opera {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

using Shape = std::vector<int64_t>;

template <class Part>
std::string text(const Part& part) {
  return (std::ostringstream() << part).str();
}

inline std::string text(const Shape& shape) {
  std::string items;
  for (int64_t size : shape) items += (items.empty() ? "" : ", ") + text(size);
  return "[" + items + "]";
}

// Raises ValueError in Python.
template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) throw std::invalid_argument((text(message) + ...));
}

// The binding guarantees that every element which `shape` and `stride` reach lies in the tensor's storage.
struct Tensor {
  void* data;
  std::string dtype;   // as torch prints it: "torch.float32"
  std::string device;  // "cpu" or "cuda:0"
  Shape shape;
  Shape stride;  // in elements

  int64_t numel() const {
    int64_t count = 1;
    for (int64_t size : shape) count *= size;
    return count;
  }

  bool is_contiguous() const {
    int64_t step = 1;
    for (size_t axis = shape.size(); axis-- > 0; step *= shape[axis]) {
      if (shape[axis] > 1 && stride[axis] != step) return numel() == 0;
    }
    return true;
  }

  // The data, once it is known to be a contiguous array of this description.
  template <class T>
  T* expect(const char* name, const std::string& want_dtype, const Shape& want_shape,
            const std::string& want_device) const {
    require(dtype == want_dtype, "expected ", name, " in ", want_dtype, ", got ", dtype);
    require(shape == want_shape, "expected ", name, " of shape ", want_shape, ", got ", shape);
    require(device == want_device, "expected ", name, " on ", want_device, ", got ", device);
    require(is_contiguous(), "expected ", name, " to be contiguous, got strides ", stride);
    return static_cast<T*>(data);
  }
};

// Calls `body` with a value of the C++ type that stands for `dtype`.
template <class Body>
void with_float_type(const std::string& dtype, Body body) {
  if (dtype == "torch.float32") return body(float{});
  if (dtype == "torch.bfloat16") return body(BFloat16{});
  if (dtype == "torch.float16") return body(Float16{});
  require(false, "expected float32, bfloat16 or float16, got ", dtype);
}

}  // namespace opera
