// An LM head on the CPU. A tile is a panel of rows by kColumns logits; it is summed or differentiated as soon as it has
// been multiplied. A task is one part of the vocabulary for a band of panels. Parts are fixed and are merged from the
// left, so a row's result depends neither on its neighbours nor on the number of threads.
#include "../linear_logprobs.h"

#include <atomic>
#include <memory>

#include "panels.h"

namespace opera {
namespace {

// Columns of a tile. Their weights stay in the L2 cache while a band's panels pass by.
constexpr int64_t kColumns = 64;
// Terms summed at a time: this much of a panel stays in the L1 cache. Short sums also round less.
constexpr int64_t kDepth = 192;
// Panels in a band, at most: enough to hide the time that the weights take to arrive.
constexpr int64_t kBand = 48;
// Columns in a part of the forward pass, which keeps three floats for each part of a row.
constexpr int64_t kPart = 8 * kColumns;

static_assert(kPadding % kRows == 0 && kColumns % kStep == 0);

// Logits, short of their scale: x[c * kWide + n] holds rows first_row + n * kLanes onwards of column first_column + c.
struct Tile {
  int64_t first_row, rows, first_column, columns;
  Vec x[kColumns * kWide];

  int64_t vectors() const { return ceil_div(rows, kLanes); }

  // Calls visit(row, c, n, lane) for each row whose target is in the tile.
  template <class Visit>
  void for_each_target(const int64_t* target, Visit visit) const {
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t word = target[first_row + r];
      if (word < first_column || word >= first_column + columns) continue;
      visit(first_row + r, word - first_column, r / kLanes, r % kLanes);
    }
  }
};

// `Summary` for a vector of rows.
struct Summaries {
  Vec top = splat(Summary{}.top), total{}, moment{};

  void raise_to(Vec new_top, float rate) {
    const Vec drop = floor_exponent((top - new_top) * rate), factor = exp2_floored(drop);
    *this = {new_top, total * factor, (moment + drop * total) * factor};
  }

  void absorb(const Tile& tile, int64_t n, float rate) {
    Vec new_top = top, tile_total{}, tile_moment{};
    for (int64_t c = 0; c < tile.columns; ++c) new_top = max(tile.x[c * kWide + n], new_top);
    for (int64_t c = 0; c < tile.columns; ++c) {
      const Vec t = floor_exponent((tile.x[c * kWide + n] - new_top) * rate), power = exp2_floored(t);
      tile_total += power, tile_moment += t * power;
    }
    merge({new_top, tile_total, tile_moment}, rate);
  }

  void merge(Summaries other, float rate) {
    raise_to(max(other.top, top), rate);
    other.raise_to(top, rate);
    total += other.total, moment += other.moment;
  }
};

template <class T>
void pack_panel(const Head<T>& head, int64_t first_row, Vec* panel) {
  const int64_t rows = std::min<int64_t>(kRows, head.count - first_row), width = head.width;
  const float* hidden = head.hidden + first_row * width;
  float* to = reinterpret_cast<float*>(panel);
  // A stretch of one row at a time: when the width is a power of two, a column's values collide in the cache.
  for (int64_t start = 0; start < width; start += kDepth) {
    const int64_t stop = std::min(start + kDepth, width);
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t k = start; k < stop; ++k) to[k * kRows + r] = hidden[r * width + k];
    }
  }
}

// A tile's weights in float32, in whole steps: where they lie if they are so already, or else in `scratch`.
template <class T>
const float* widened(const Head<T>& head, const Tile& tile, float* scratch) {
  const T* weights = head.weight + tile.first_column * head.width;
  if constexpr (std::is_same_v<T, float>) {
    if (tile.columns % kStep == 0) return weights;
  }
  const int64_t count = tile.columns * head.width;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(scratch + i, load(weights + i));
  if (i < count) store(scratch + i, load(weights + i, count - i, 0), count - i);
  std::fill(scratch + count, scratch + ceil_div(tile.columns, kStep) * kStep * head.width, 0.0f);
  return scratch;
}

template <class T>
void multiply(const Head<T>& head, const float* weights, const Vec* panel, Tile& tile) {
  const int64_t columns = ceil_div(tile.columns, kStep) * kStep;
  for (int64_t c = 0; c < columns; ++c) {
    std::fill_n(tile.x + c * kWide, kWide, splat(head.bias && c < tile.columns ? head.bias[tile.first_column + c] : 0));
  }
  with_vectors(tile.vectors(), [&](auto vectors) {
    for (int64_t k = 0; k < head.width; k += kDepth) {
      const int64_t depth = std::min(kDepth, head.width - k);
      product<vectors()>(weights + k, head.width, 1, panel + k * kWide, kWide, columns, depth,
                         [x = tile.x](int64_t c, int n, Vec sum) { x[c * kWide + n] += sum; });
    }
  });
  if (head.squash) std::transform(tile.x, std::end(tile.x), tile.x, [&](Vec x) { return tanh(x * *head.squash); });
}

// Calls use(tile) on every tile. One thread meets all tiles of the same `part` columns and rows, from the left.
template <class T, class Use>
void for_each_tile(const Head<T>& head, int64_t part, int threads, Use use) {
  const int64_t panel_count = ceil_div(head.count, kRows), panel_size = head.width * kWide;
  const int64_t bands = ceil_div(panel_count, kBand), tasks = ceil_div(head.vocab, part) * bands;
  // Allocated here, since an exception cannot leave a parallel region.
  Buffer panels(panel_count * panel_size);
  const std::unique_ptr<float[]> scratches(new float[std::min<int64_t>(threads, tasks) * kColumns * head.width]);
  std::atomic<int64_t> scratches_taken{0};
#pragma omp parallel num_threads(threads) if (tasks > 1)
  {
#pragma omp for
    for (int64_t p = 0; p < panel_count; ++p) pack_panel(head, p * kRows, panels.vectors() + p * panel_size);
    float* scratch = nullptr;
    Tile tile{};
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < tasks; ++task) {
      if (!scratch) scratch = scratches.get() + scratches_taken++ * kColumns * head.width;
      const int64_t band = task % bands, start = task / bands * part, stop = std::min(start + part, head.vocab);
      for (tile.first_column = start; tile.first_column < stop; tile.first_column += kColumns) {
        tile.columns = std::min(kColumns, stop - tile.first_column);
        const float* weights = widened(head, tile, scratch);
        for (int64_t p = band * panel_count / bands; p < (band + 1) * panel_count / bands; ++p) {
          tile.first_row = p * kRows, tile.rows = std::min<int64_t>(kRows, head.count - tile.first_row);
          multiply(head, weights, panels.vectors() + p * panel_size, tile);
          use(tile);
        }
      }
    }
  }
}

}  // namespace

template <Isa isa, class T>
void CpuHead<isa, T>::forward(const Head<T>& head, const Scores& scores, int threads) {
  const int64_t parts = ceil_div(head.vocab, kPart), vectors = ceil_div(head.count, kLanes);
  const float rate = head.scale * kLog2E;
  std::vector<Summaries> summaries(parts * vectors);
  std::vector<float> picked(head.count, NAN);
  for_each_tile(head, kPart, threads, [&](const Tile& tile) {
    Summaries* own = &summaries[tile.first_column / kPart * vectors + tile.first_row / kLanes];
    for (int64_t n = 0; n < tile.vectors(); ++n) own[n].absorb(tile, n, rate);
    tile.for_each_target(head.target, [&](int64_t row, int64_t c, int64_t n, int64_t lane) {
      picked[row] = tile.x[c * kWide + n][lane];
    });
  });
  for (int64_t i = vectors; i < parts * vectors; ++i) summaries[i % vectors].merge(summaries[i], rate);
  for (int64_t row = 0; row < head.count; ++row) {
    const Summaries& all = summaries[row / kLanes];
    const int lane = row % kLanes;
    scores.set(row, {all.top[lane], all.total[lane], all.moment[lane]}, picked[row], head.scale);
  }
}

template <Isa isa, class T>
void CpuHead<isa, T>::gradient(const Head<T>& head, const Upstream& upstream, float* dx, int threads) {
  struct Terms {
    Vec top, shift, base, slope;
  };
  std::vector<Terms> terms(ceil_div(head.count, kLanes));
  for (int64_t row = 0; row < head.count; ++row) {
    const RowGradient g = upstream.row(row, head.scale);
    Terms& to = terms[row / kLanes];
    const int lane = row % kLanes;
    to.top[lane] = g.top, to.shift[lane] = g.shift, to.base[lane] = g.base, to.slope[lane] = g.slope;
  }
  const int64_t stride = head.padded_count();
  const float rate = head.scale * kLog2E;
  const auto through_cap = [squash = head.squash](auto grad, auto x) {
    return squash ? grad * (*squash * (1.0f - x * x)) : grad;
  };
  for_each_tile(head, kColumns, threads, [&](const Tile& tile) {
    float* out = dx + tile.first_column * stride;
    for (int64_t n = 0; n < tile.vectors(); ++n) {
      const Terms g = terms[tile.first_row / kLanes + n];
      for (int64_t c = 0; c < tile.columns; ++c) {
        const Vec x = tile.x[c * kWide + n], u = floor_exponent((x - g.top) * rate - g.shift);
        store(out + c * stride + tile.first_row + n * kLanes, through_cap(exp2_floored(u) * (g.base + g.slope * u), x));
      }
    }
    tile.for_each_target(head.target, [&](int64_t row, int64_t c, int64_t n, int64_t lane) {
      out[c * stride + row] += through_cap(upstream.row(row, head.scale).hit, tile.x[c * kWide + n][lane]);
    });
  });
}

template struct CpuHead<kIsa, float>;
template struct CpuHead<kIsa, BFloat16>;
template struct CpuHead<kIsa, Float16>;

}  // namespace opera
