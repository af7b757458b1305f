// Tree attention's backward pass, in one sweep that rebuilds the softmax from its log-sum-exp.
//
// A thread takes one key head and one part of its tiles of panels. It alone adds to that part's key and value gradients,
// in the order of the tiles, so results repeat bit for bit.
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
    with_vectors(std::min(wide, vectors - first), [&](auto n) {
      product<n()>(factors, kRows, 1, rows.buffer.vectors() + first, stride, span.stop - span.start, count,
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
      for (int n = 0; n < N; ++n) dscores[c * kWide + n] *= scores[c * kWide + n] = exp2(scores[c * kWide + n] - lse[n]);
    }
    add_to_keys(dvalue, span, scores, dout_rows, panel.rows);
    add_to_keys(dkey, span, dscores, query_rows, panel.rows);
    add_weighted<N>(block.key, span, dscores, dquery.vectors());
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
    Viewers viewers;
    for (int64_t p = 0; p < panels; ++p) {
      states_[p].panel.place(tree_, key_head, first_panel + p);
      viewers.include(states_[p].panel.viewers);
      begin(states_[p]);
    }
    finder.for_each_block(attention_, key_head, viewers, block_, [&] {
      dkey_.buffer.clear(), dvalue_.buffer.clear();
      for (int64_t p = 0; p < panels; ++p) {
        Gradient& state = states_[p];
        const Span span = block_.span(state.panel.viewers);
        if (span.start == span.stop) continue;
        with_vectors(ceil_div(state.panel.rows, kLanes),
                     [&](auto n) { state.absorb<n()>(block_, span, tree_.softcap, dkey_, dvalue_); });
      }
      scatter(part, key_head);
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
    to_columns(state.query_rows, tree_.scale * kLog2E, state.query.vectors());
    to_columns(state.dout_rows, 1, state.dout.vectors());
    state.dquery.clear();
  }

  void scatter(int64_t part, int64_t key_head) {
    const int64_t size = tree_.size;
    const float scale = tree_.scale;
    for (int c = 0; c < block_.count; ++c) {
      const int64_t start = ((part * tree_.tokens + block_.index[c]) * tree_.key_heads + key_head) * size;
      const float *dkey = dkey_[c], *dvalue = dvalue_[c];
      for (int64_t d = 0; d < size; ++d) gradients_.dkey[start + d] += dkey[d] * scale;
      for (int64_t d = 0; d < size; ++d) gradients_.dvalue[start + d] += dvalue[d];
    }
  }

  void finish(Gradient& state) {
    const Panel& panel = state.panel;
    Vec scale[kWide];
    std::fill_n(scale, kWide, splat(tree_.scale));
    to_rows(state.dquery.vectors(), scale, rows_);
    for (int r = 0; r < panel.rows; ++r) rows_.drain(r, gradients_.dquery.at(panel.query[r], panel.head[r]));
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
  // Parts take turns at the tiles, at least four each, so that they get equal work.
  const int64_t tile = std::clamp<int64_t>(per_head / (4 * parts), 1, kPanels);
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
