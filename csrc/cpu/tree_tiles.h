// The tiles of tree attention, and the walk over those that hold work.
//
// A row is one query head of one token; the rows of a key head are numbered token by token. A panel is a few vectors
// of consecutive rows. A block is the next keys that any of several panels sees, gathered from wherever they lie in the
// tree and widened to float32, so the cost of copying them is shared and no stride can make them collide in the cache.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "../tree_attention.h"
#include "panels.h"

namespace opera {
namespace {

using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

// Keys in a block. A panel's scores against them stay in the L1 cache.
constexpr int kKeys = 128;
// Panels that share a block, at most. Their state stays in the L2 cache.
constexpr int64_t kPanels = 16;
// Keys between the one being copied and the one being fetched. Their addresses are beyond a hardware prefetcher.
constexpr int kAhead = 8;

template <class T>
OPERA_INLINE void prefetch(const T* head, int64_t size) {
  for (int64_t d = 0; d < size; d += 64 / sizeof(T)) __builtin_prefetch(head + d);
}

// Heads in float32, one a row, padded with zeros.
struct Matrix {
  int64_t size, width, stride;  // in floats
  Buffer buffer;

  Matrix(int64_t rows, int64_t size)
      : size(size),
        width(ceil_div(size, std::max(kStep, kLanes)) * std::max(kStep, kLanes)),
        stride(width | 16),  // an odd number of cache lines spreads a column over every set
        buffer(rows * stride / kLanes) {}

  float* operator[](int64_t row) { return reinterpret_cast<float*>(buffer.vectors()) + row * stride; }

  template <class T>
  OPERA_INLINE void fill(int64_t row, const T* head) {
    float* to = (*this)[row];
    const int64_t count = size;
    int64_t d = 0;
    for (; d + kLanes <= count; d += kLanes) store(to + d, load(head + d));
    if (d < count) store(to + d, load(head + d, count - d, 0));
  }

  template <class T>
  void drain(int64_t row, float factor, T* head) {
    const float* from = (*this)[row];
    const int64_t count = size;
    int64_t d = 0;
    for (; d + kLanes <= count; d += kLanes) store(head + d, load(from + d) * factor);
    if (d < count) store(head + d, load(from + d) * factor, count - d);
  }
};

// The tokens from `first` to `last`, and the range of the lowest positions that their windows reach.
struct Viewers {
  int32_t first = INT32_MAX, last = 0, low_horizon = INT32_MAX, high_horizon = INT32_MIN;

  void include(const Viewers& other) {
    first = std::min(first, other.first), low_horizon = std::min(low_horizon, other.low_horizon);
    last = std::max(last, other.last), high_horizon = std::max(high_horizon, other.high_horizon);
  }
  bool any_may_see(int32_t key, int32_t end, int32_t position) const {
    return key <= last && first < end && position >= low_horizon;
  }
  bool all_see(int32_t key, int32_t end, int32_t position) const {
    return key <= first && last < end && position >= high_horizon;
  }
};

struct Panel {
  int rows;
  int32_t query[kRows], head[kRows];
  Ints token[kWide], horizon[kWide];
  Viewers viewers;

  void place(const Tree& tree, int64_t key_head, int64_t index) {
    const int64_t group = tree.heads / tree.key_heads, first = index * kRows;
    rows = std::min<int64_t>(kRows, tree.queries * group - first);
    viewers = {};
    for (int64_t r = 0, t = first / group, g = first % group; r < kRows; ++r) {
      const int32_t i = tree.tokens - tree.queries + t;
      const int64_t lowest = tree.positions ? int64_t{tree.positions[i]} - tree.window + 1 : 0;
      const int32_t reach = std::max<int64_t>(lowest, INT32_MIN);
      query[r] = t, head[r] = key_head * group + g;
      token[r / kLanes][r % kLanes] = i, horizon[r / kLanes][r % kLanes] = reach;
      viewers.include({i, i, reach, reach});
      // Spare lanes repeat the last row.
      if (r + 1 < rows && ++g == group) g = 0, ++t;
    }
  }
};

inline int64_t panels_of_a_head(const Tree& tree) {
  return ceil_div(tree.queries * tree.heads / tree.key_heads, kRows);
}

// The keys [start, stop) of a block that a panel must visit. Those before `masked` are visible to all its rows.
struct Span {
  int start, masked, stop;
};

struct Block {
  int count;
  int32_t index[kKeys], end[kKeys], position[kKeys];
  int32_t low_end, low_position;
  Matrix key, value;

  explicit Block(int64_t size) : key(kKeys, size), value(kKeys, size) {}

  template <class T>
  void gather(const Attention<T>& attention, int64_t key_head) {
    for (int c = 0; c < count; ++c) {
      const int32_t coming = index[std::min(c + kAhead, count - 1)];
      prefetch(attention.key.at(coming, key_head), attention.tree.size);
      prefetch(attention.value.at(coming, key_head), attention.tree.size);
      key.fill(c, attention.key.at(index[c], key_head));
      value.fill(c, attention.value.at(index[c], key_head));
    }
    // Nobody sees the padding, but it is multiplied by zero, so it must be finite.
    for (int c = count; c % kStep; ++c) {
      index[c] = end[c] = position[c] = 0;
      std::fill_n(key[c], key.width, 0.0f);
      std::fill_n(value[c], value.width, 0.0f);
    }
  }

  Span span(const Viewers& viewers) const {
    if (count % kStep == 0 && viewers.all_see(index[count - 1], low_end, low_position)) return {0, count, count};
    int start = 0, stop = count;
    while (start < stop && !viewers.any_may_see(index[start], end[start], position[start])) ++start;
    if (start == stop) return {};
    while (!viewers.any_may_see(index[stop - 1], end[stop - 1], position[stop - 1])) --stop;
    int masked = start -= start % kStep;
    while (masked < stop && viewers.all_see(index[masked], end[masked], position[masked])) ++masked;
    return {start, masked, static_cast<int>(ceil_div(stop, kStep) * kStep)};
  }
};

// Finds the keys that some tokens see without a look at every key.
class KeyFinder {
 public:
  explicit KeyFinder(const Tree& tree) : reach_(ceil_div(tree.tokens, kRun)) {
    for (int64_t j = 0; j < tree.tokens; ++j) reach_[j / kRun] = std::max(reach_[j / kRun], tree.ends[j]);
  }

  // Fills `block` with the keys that the states' panels see, in order. For each panel that sees some of a block, calls
  // visit(n, state, span), where n is the panel's number of vectors as a compile-time constant.
  template <class T, class State, class Visit, class After>
  void walk(const Attention<T>& attention, int64_t key_head, State* states, int64_t panels, Block& block, Visit visit,
            After after_block) const {
    Viewers viewers;
    for (int64_t p = 0; p < panels; ++p) viewers.include(states[p].panel.viewers);
    for (int64_t next = 0; next <= viewers.last;) {
      next = find(attention.tree, viewers, next, block);
      if (block.count == 0) return;
      block.gather(attention, key_head);
      for (int64_t p = 0; p < panels; ++p) {
        const Panel& panel = states[p].panel;
        const Span span = block.span(panel.viewers);
        if (span.start == span.stop) continue;
        with_vectors(ceil_div(panel.rows, kLanes), [&](auto n) { visit(n, states[p], span); });
      }
      after_block();
    }
  }

 private:
  static constexpr int64_t kRun = 64;
  std::vector<int32_t> reach_;  // the greatest end in each run of keys

  // Lists the next block's keys from key j on, and returns where to go on from.
  int64_t find(const Tree& tree, Viewers viewers, int64_t j, Block& block) const {
    int count = 0;
    int32_t low_end = INT32_MAX, low_position = INT32_MAX;
    for (; j <= viewers.last && count < kKeys; ++j) {
      const int32_t end = tree.ends[j], position = tree.positions ? tree.positions[j] : 0;
      if (viewers.any_may_see(j, end, position)) {
        block.index[count] = j, block.end[count] = end, block.position[count++] = position;
        low_end = std::min(low_end, end), low_position = std::min(low_position, position);
      } else if (reach_[j / kRun] <= viewers.first) {
        j |= kRun - 1;
      }
    }
    block.count = count, block.low_end = low_end, block.low_position = low_position;
    return j;
  }
};

// Calls run(worker, task) for each task in [0, tasks). Each thread has a worker of its own, and takes tasks as it goes.
template <class Make, class Run>
void share_out(int64_t tasks, int threads, Make make, Run run) {
  // Workers allocate, and an exception cannot leave a parallel region.
  std::vector<decltype(make())> workers;
  const int count = std::clamp<int64_t>(tasks, 1, threads);
  for (int i = 0; i < count; ++i) workers.push_back(make());
  std::atomic<int64_t> next{0};
#pragma omp parallel for num_threads(count)
  for (int i = 0; i < count; ++i) {
    for (int64_t task; (task = next++) < tasks;) run(workers[i], task);
  }
}

}  // namespace
}  // namespace opera
