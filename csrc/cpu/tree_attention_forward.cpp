// Tree attention's forward pass. A thread takes some panels of one key head, and runs an online softmax for each of
// them over the blocks that they see, from the first key to the last.
#include <cmath>

#include "tree_math.h"

namespace opera {
namespace {

struct Softmax {
  Panel panel;
  Buffer query, out;
  Vec top[kWide], total[kWide];

  explicit Softmax(int64_t width) : query(width * kWide), out(width * kWide) {}

  template <int N>
  void absorb(Block& block, Span span, float softcap) {
    Vec scores[kKeys * kWide];
    dot_products<N>(block.key, span, query.vectors(), scores);
    if (softcap) cap<N>(softcap, span, scores, nullptr);
    hide<N>(panel, block, span, scores);

    Vec new_top[N], sum[N] = {};
    std::copy_n(top, N, new_top);
    for (int c = span.start; c < span.stop; ++c) {
      for (int n = 0; n < N; ++n) new_top[n] = max(scores[c * kWide + n], new_top[n]);
    }
    for (int c = span.start; c < span.stop; ++c) {
      for (int n = 0; n < N; ++n) sum[n] += scores[c * kWide + n] = exp2(scores[c * kWide + n] - new_top[n]);
    }
    Vec shrink[N];
    for (int n = 0; n < N; ++n) {
      shrink[n] = exp2(top[n] - new_top[n]);
      top[n] = new_top[n], total[n] = total[n] * shrink[n] + sum[n];
    }
    weighted_sum<N>(block.value, span, scores, [&shrink, to = out.vectors()](int64_t d, int n, Vec part) {
      to[d * kWide + n] = to[d * kWide + n] * shrink[n] + part;
    });
  }
};

// One thread's memory.
template <class T>
class Worker {
 public:
  Worker(const Attention<T>& attention, int64_t panels)
      : attention_(attention), tree_(attention.tree), rows_(kRows, tree_.size), block_(tree_.size),
        states_(panels, Softmax(rows_.width)) {}

  void run(const KeyFinder& finder, int64_t key_head, int64_t first_panel, int64_t panels) {
    for (int64_t p = 0; p < panels; ++p) states_[p].panel.place(tree_, key_head, first_panel + p);
    for (int64_t p = 0; p < panels; ++p) begin(states_[p], states_[std::min(p + 1, panels - 1)].panel);
    const auto absorb = [&](auto n, Softmax& state, Span span) { state.absorb<n()>(block_, span, tree_.softcap); };
    finder.walk(attention_, key_head, states_.data(), panels, block_, absorb, [] {});
    for (int64_t p = 0; p < panels; ++p) finish(states_[p]);
  }

 private:
  void begin(Softmax& state, const Panel& next) {
    const Panel& panel = state.panel;
    float sinks[kRows];
    for (int r = 0; r < kRows; ++r) {
      prefetch(attention_.query.at(next.query[r], next.head[r]), tree_.size);
      rows_.fill(r, attention_.query.at(panel.query[r], panel.head[r]));
      sinks[r] = tree_.sinks ? tree_.sinks[panel.head[r]] * kLog2E : -kInfinity;
    }
    to_columns(rows_, tree_.scale * kLog2E, state.query);
    state.out.clear();
    for (int n = 0; n < kWide; ++n) {
      state.top[n] = max(load(sinks + n * kLanes), splat(kFloor));
      state.total[n] = exp2(load(sinks + n * kLanes) - state.top[n]);
    }
  }

  void finish(Softmax& state) {
    const Panel& panel = state.panel;
    to_rows(state.out, rows_);
    for (int r = 0; r < panel.rows; ++r) {
      const float top = state.top[r / kLanes][r % kLanes], sum = state.total[r / kLanes][r % kLanes];
      const float total = sum == 0 ? 1 : sum;  // a row that sees nothing
      rows_.drain(r, 1 / total, attention_.out.at(panel.query[r], panel.head[r]));
      attention_.lse[panel.query[r] * tree_.heads + panel.head[r]] = (top + std::log2(total)) * kLn2;
    }
  }

  const Attention<T>& attention_;
  const Tree& tree_;
  Matrix rows_;
  Block block_;
  std::vector<Softmax> states_;
};

struct Task {
  int64_t key_head, first_panel, panels;
};

// Tasks shrink toward the end, so that the threads finish together. A sequence's last panels cost most, and go first.
std::vector<Task> divide(const Tree& tree, int threads) {
  std::vector<Task> tasks;
  const int64_t per_head = panels_of_a_head(tree);
  for (int64_t left = per_head * tree.key_heads; left > 0; left -= tasks.back().panels) {
    const int64_t key_head = (left - 1) / per_head, stop = left - key_head * per_head;
    const int64_t panels = std::min({stop, kPanels, ceil_div(left, 2 * threads - 1)});
    tasks.push_back({key_head, stop - panels, panels});
  }
  return tasks;
}

}  // namespace

template <Isa isa, class T>
void attend(const Attention<T>& attention, int threads) {
  const KeyFinder finder(attention.tree);
  const std::vector<Task> tasks = divide(attention.tree, threads);
  const int64_t panels = std::min(kPanels, panels_of_a_head(attention.tree));
  share_out(tasks.size(), threads, [&] { return Worker<T>(attention, panels); }, [&](Worker<T>& worker, int64_t i) {
    worker.run(finder, tasks[i].key_head, tasks[i].first_panel, tasks[i].panels);
  });
}

template void attend<kIsa>(const Attention<float>&, int);
template void attend<kIsa>(const Attention<BFloat16>&, int);
template void attend<kIsa>(const Attention<Float16>&, int);

}  // namespace opera
