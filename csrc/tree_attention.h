// Attention over a packed prefix tree on the CPU, forward and backward. docs/tree-attention.md describes the layout.
#pragma once

#include <optional>
#include <tuple>

#include "isa.h"
#include "tensor.h"

namespace opera {

// ends, positions, sinks, window, scale and soft cap: the `Options` of opera_kernels/ops/tree_attention.py.
using TreeOptions = std::tuple<Tensor, std::optional<Tensor>, std::optional<Tensor>, int32_t, float, float>;

// These check their arguments, then run on `threads` threads.
void tree_attention_forward(const Tensor& query, const Tensor& key, const Tensor& value, const TreeOptions& options,
                            const Tensor& out, const Tensor& lse, int threads);

// Adds to `dkey` and `dvalue`, which are float32 [parts, S, Hkv, D]. One thread at a time owns a key head of a part.
void tree_attention_backward(const Tensor& query, const Tensor& key, const Tensor& value, const TreeOptions& options,
                             const Tensor& out, const Tensor& lse, const Tensor& dout, const Tensor& dquery,
                             const Tensor& dkey, const Tensor& dvalue, const Tensor& delta, int threads);

// A tensor [tokens, heads, D] whose last axis is contiguous.
template <class T>
struct Heads {
  T* data;
  int64_t stride_token, stride_head;

  T* at(int64_t token, int64_t head) const { return data + token * stride_token + head * stride_head; }
};

struct Tree {
  int64_t queries, tokens, heads, key_heads, size;  // T, S, Hq, Hkv, D
  const int32_t* ends;
  const int32_t* positions;  // null without a window
  const float* sinks;        // null without sinks
  int32_t window;
  float scale, softcap;  // a soft cap of 0 is none
};

template <class T>
struct Attention {
  Tree tree;
  Heads<T> query, key, value, out;
  float* lse;
};

template <class T>
struct AttentionGradients {
  Heads<T> dout, dquery;
  float *dkey, *dvalue, *delta;
  int64_t parts;
};

template <Isa isa, class T>
void attend(const Attention<T>& attention, int threads);

template <Isa isa, class T>
void attend_backward(const Attention<T>& attention, const AttentionGradients<T>& gradients, int threads);

}  // namespace opera
