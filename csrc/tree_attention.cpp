#include "tree_attention.h"

#include <algorithm>

namespace opera {
namespace {

template <class T>
Heads<T> input(const char* name, const Tensor& tensor, const Shape& shape, const Tensor& query) {
  require(tensor.dtype == query.dtype, "expected ", name, " in ", query.dtype, ", got ", tensor.dtype);
  require(tensor.shape == shape, "expected ", name, " of shape ", shape, ", got ", tensor.shape);
  require(tensor.device == "cpu", "expected ", name, " on cpu, got ", tensor.device);
  require(tensor.stride[2] == 1 || shape[2] == 1, "expected ", name, " with contiguous heads, got strides ",
          tensor.stride);
  return {static_cast<T*>(tensor.data), tensor.stride[0], tensor.stride[1]};
}

template <class T>
Heads<T> like_query(const char* name, const Tensor& tensor, const Tensor& query) {
  return {tensor.expect<T>(name, query.dtype, query.shape, "cpu"), query.shape[1] * query.shape[2], query.shape[2]};
}

float* floats(const char* name, const Tensor& tensor, const Shape& shape) {
  return tensor.expect<float>(name, "torch.float32", shape, "cpu");
}

Tree checked_tree(const Shape& query, const Shape& key, const TreeOptions& options) {
  require(query.size() == 3 && key.size() == 3 && query[0] <= key[0] && key[0] <= INT32_MAX && key[1] > 0 &&
              query[1] > 0 && query[1] % key[1] == 0 && query[2] > 0 && query[2] == key[2],
          "expected query [T, Hq, D] and key [S, Hkv, D], where T <= S and Hkv divides Hq, got ", query, " and ", key);
  const auto& [ends, positions, sinks, window, scale, softcap] = options;
  require(!positions || window > 0, "expected a window of at least 1, got ", window);
  const auto layout = [&](const char* name, const Tensor& tensor) {
    return tensor.expect<int32_t>(name, "torch.int32", {key[0]}, "cpu");
  };
  return {query[0], key[0], query[1], key[1], query[2],
          layout("ends", ends), positions ? layout("positions", *positions) : nullptr,
          sinks ? floats("sinks", *sinks, {query[1]}) : nullptr, window, scale, softcap};
}

template <class T>
Attention<T> checked_attention(const Tensor& query, const Tensor& key, const Tensor& value, const TreeOptions& options,
                               const Tensor& out, const Tensor& lse) {
  const Tree tree = checked_tree(query.shape, key.shape, options);
  return {tree,
          input<T>("query", query, query.shape, query),
          input<T>("key", key, key.shape, query),
          input<T>("value", value, key.shape, query),
          like_query<T>("out", out, query),
          floats("lse", lse, {tree.queries, tree.heads})};
}

}  // namespace

void tree_attention_forward(const Tensor& query, const Tensor& key, const Tensor& value, const TreeOptions& options,
                            const Tensor& out, const Tensor& lse, int threads) {
  with_float_type(query.dtype, [&](auto zero) {
    const auto attention = checked_attention<decltype(zero)>(query, key, value, options, out, lse);
    with_isa([&](auto isa) { attend<isa()>(attention, std::max(threads, 1)); });
  });
}

void tree_attention_backward(const Tensor& query, const Tensor& key, const Tensor& value, const TreeOptions& options,
                             const Tensor& out, const Tensor& lse, const Tensor& dout, const Tensor& dquery,
                             const Tensor& dkey, const Tensor& dvalue, const Tensor& delta, int threads) {
  with_float_type(query.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto attention = checked_attention<T>(query, key, value, options, out, lse);
    const int64_t parts = dkey.shape.empty() ? 1 : std::max<int64_t>(dkey.shape[0], 1);
    const Shape in_parts{parts, key.shape[0], key.shape[1], key.shape[2]};
    const AttentionGradients<T> gradients{input<T>("dout", dout, query.shape, query),
                                          like_query<T>("dquery", dquery, query),
                                          floats("dkey", dkey, in_parts),
                                          floats("dvalue", dvalue, in_parts),
                                          floats("delta", delta, lse.shape),
                                          parts};
    with_isa([&](auto isa) { attend_backward<isa()>(attention, gradients, std::max(threads, 1)); });
  });
}

}  // namespace opera
