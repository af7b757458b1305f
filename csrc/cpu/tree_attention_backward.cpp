// Tree attention's backward pass, in one sweep that rebuilds the softmax from its log-sum-exp.
//
// A thread takes one key head and one part of its tiles of panels. It alone adds to that part's key and value
// gradients, in the order of the tiles, so results repeat bit for bit.
#include "tree_math.h"

namespace opera {
namespace {

// gradient[c] += the sum of weights[c][r] * rows[r] over a panel's rows, for the keys of a span.
void add_to_keys(Matrix& gradient, Span span, const Vec* weights, Matrix& rows, int count) {
  const int64_t vectors = rows.width / kLanes, stride = rows.stride / kLanes;
  const auto* factors = reinterpret_cast<const float*>(weights + span.start * kWide);
  for (int64_t first = 0, wide; first < vectors; first += wide) {
    wide = vectors - first == 4 ? 2 : kWide;  // a lone vector would wait for its loads
    Vec* to = gradient.buffer.vectors() + span.start * stride + first;
    with_vectors(std::min(wide, vectors - first), [&](auto width) {
      product<width()>(factors, kRows, 1, rows.buffer.vectors() + first, stride, span.stop - span.start, count,
                   [to, stride](int64_t c, int n, Vec sum) { to[c * stride + n] += sum; });
    });
  }
}

struct Gradient {
  Panel panel;
  Matrix query_rows, dout_rows;
  Buffer query, dout, dquery;
  Vec lse[kWide], delta[kWide];

  Gradient(int64_t size, int64_t width)
      : query_rows(kRows, size), dout_rows(kRows, size), query(width * kWide), dout(width * kWide),
        dquery(width * kWide) {}

  template <int N>
  void absorb(Block& block, Span span, float softcap, Matrix& dkey, Matrix& dvalue) {
    Vec scores[kKeys * kWide], dscores[kKeys * kWide];
    dot_products<N>(block.key, span, query.vectors(), scores);
    dot_products<N>(block.value, span, dout.vectors(), dscores);
    for (int c = span.start; c < span.stop; ++c) {
      for (int n = 0; n < N; ++n) dscores[c * kWide + n] -= delta[n];
    }
    if (softcap) cap<N>(softcap, span, scores, dscores);
    hide<N>(panel, block, span, scores);
    for (int c = span.start; c < span.stop; ++c) {
      for (int n = 0; n < N; ++n) {
        scores[c * kWide + n] = exp2(scores[c * kWide + n] - lse[n]);
        dscores[c * kWide + n] *= scores[c * kWide + n];
      }
    }
    add_to_keys(dvalue, span, scores, dout_rows, panel.rows);
    add_to_keys(dkey, span, dscores, query_rows, panel.rows);
    weighted_sum<N>(block.key, span, dscores,
                    [to = dquery.vectors()](int64_t d, int n, Vec sum) { to[d * kWide + n] += sum; });
  }
};

// One thread's memory.
template <class T>
class Worker {
 public:
  Worker(const Attention<T>& attention, const AttentionGradients<T>& gradients, int64_t panels)
      : attention_(attention), gradients_(gradients), tree_(attention.tree), rows_(kRows, tree_.size),
        dkey_(kKeys, tree_.size), dvalue_(kKeys, tree_.size), block_(tree_.size),
        states_(panels, Gradient(tree_.size, rows_.width)) {}

  void run(const KeyFinder& finder, int64_t part, int64_t key_head, int64_t first_panel, int64_t panels) {
    for (int64_t p = 0; p < panels; ++p) {
      states_[p].panel.place(tree_, key_head, first_panel + p);
      begin(states_[p]);
    }
    const auto absorb = [&](auto n, Gradient& state, Span span) {
      state.absorb<n()>(block_, span, tree_.softcap, dkey_, dvalue_);
    };
    const int64_t offset = (part * tree_.tokens * tree_.key_heads + key_head) * tree_.size;
    finder.walk(attention_, key_head, states_.data(), panels, block_, absorb, [&] {
      scatter(dkey_, tree_.scale, gradients_.dkey + offset);
      scatter(dvalue_, 1, gradients_.dvalue + offset);
    });
    for (int64_t p = 0; p < panels; ++p) finish(states_[p]);
  }

 private:
  void begin(Gradient& state) {
    const Panel& panel = state.panel;
    for (int r = 0; r < kRows; ++r) {
      const int64_t query = panel.query[r], head = panel.head[r];
      state.query_rows.fill(r, attention_.query.at(query, head));
      state.dout_rows.fill(r, gradients_.dout.at(query, head));
      rows_.fill(r, attention_.out.at(query, head));
      Vec sum{};
      for (int64_t d = 0; d < tree_.size; d += kLanes) sum += load(rows_[r] + d) * load(state.dout_rows[r] + d);
      state.delta[r / kLanes][r % kLanes] = gradients_.delta[query * tree_.heads + head] = reduce_sum(sum);
      state.lse[r / kLanes][r % kLanes] = attention_.lse[query * tree_.heads + head] * kLog2E;
    }
    to_columns(state.query_rows, tree_.scale * kLog2E, state.query);
    to_columns(state.dout_rows, 1, state.dout);
    state.dquery.clear();
  }

  // Moves the block's gradient into its keys' places, and leaves zeros.
  void scatter(Matrix& gradient, float factor, float* heads) {
    const int64_t size = tree_.size, stride = tree_.key_heads * size;
    for (int c = 0; c < block_.count; ++c) {
      prefetch(heads + block_.index[std::min(c + kAhead, block_.count - 1)] * stride, size);
      float *from = gradient[c], *to = heads + block_.index[c] * stride;
#pragma omp simd
      for (int64_t d = 0; d < size; ++d) to[d] += from[d] * factor;
    }
    gradient.buffer.clear();
  }

  void finish(Gradient& state) {
    const Panel& panel = state.panel;
    to_rows(state.dquery, rows_);
    for (int r = 0; r < panel.rows; ++r) {
      rows_.drain(r, tree_.scale, gradients_.dquery.at(panel.query[r], panel.head[r]));
    }
  }

  const Attention<T>& attention_;
  const AttentionGradients<T>& gradients_;
  const Tree& tree_;
  Matrix rows_, dkey_, dvalue_;
  Block block_;
  std::vector<Gradient> states_;
};

}  // namespace

template <Isa isa, class T>
void attend_backward(const Attention<T>& attention, const AttentionGradients<T>& gradients, int threads) {
  const KeyFinder finder(attention.tree);
  const int64_t per_head = panels_of_a_head(attention.tree), parts = gradients.parts;
  // Parts take turns at the tiles, about four or more each, so that they get equal work.
  const int64_t tile = std::clamp<int64_t>(ceil_div(per_head, parts == 1 ? 1 : 4 * parts), 1, kPanels);
  const auto make = [&] { return Worker<T>(attention, gradients, tile); };
  share_out(attention.tree.key_heads * parts, threads, make, [&](Worker<T>& worker, int64_t task) {
    const int64_t key_head = task / parts, part = task % parts;
    for (int64_t first = part * tile; first < per_head; first += parts * tile) {
      worker.run(finder, part, key_head, first, std::min(tile, per_head - first));
    }
  });
}

template void attend_backward<kIsa>(const Attention<float>&, const AttentionGradients<float>&, int);
template void attend_backward<kIsa>(const Attention<BFloat16>&, const AttentionGradients<BFloat16>&, int);
template void attend_backward<kIsa>(const Attention<Float16>&, const AttentionGradients<Float16>&, int);

}  // namespace opera
