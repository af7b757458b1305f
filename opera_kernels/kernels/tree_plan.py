"""Finds the tiles of the tree's mask that hold work, on the device.

A row is one query head of one token; the rows of a key head are numbered token by token, so a tile of rows spans the
whole group of heads. A pair of a row tile and a key tile is hidden, partly visible or clear. One program scans the
partners of one tile and writes down where that kind changes: [count, 4 * start + kind, ..., 4 * stop].
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

HIDDEN, PARTIAL, CLEAR = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# A fixed width keeps the plan linear in the tokens. If a tile has more runs, its last takes the rest and is masked.
WIDTH = tl.constexpr(64)
_MAX_RUNS = tl.constexpr(WIDTH.value - 2)
_PARTNERS = tl.constexpr(16)  # Tiles classified in one step of the scan.


@triton.jit
def run_bounds(plan_row, run, KIND: tl.constexpr):
    """The first and one past the last partner tile of a run, or an empty range if the run is of another kind."""
    entry = tl.load(plan_row + 1 + run)
    return entry >> 2, tl.where((entry & 3) == KIND, tl.load(plan_row + 2 + run), entry) >> 2


@triton.jit
def horizon(position, window):
    """The lowest position that a query at `position` sees."""
    return tl.maximum(position.to(tl.int64) - window + 1, -(2**31)).to(tl.int32)


@triton.jit
def _kinds(
    row_tile, key_tile, ends, positions, stored, tokens, window,
    GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The kinds of pairs of tiles, given as two vectors that broadcast. Overhanging lanes repeat the last token."""
    token = tl.minimum(stored + (row_tile[:, None] * ROWS + tl.arange(0, ROWS)[None, :]) // GROUP, tokens - 1)
    key = tl.minimum(key_tile[:, None] * KEYS + tl.arange(0, KEYS)[None, :], tokens - 1)
    first = stored + row_tile * ROWS // GROUP
    last = tl.minimum(stored + (row_tile * ROWS + ROWS - 1) // GROUP, tokens - 1)
    end = tl.load(ends + key)
    some = (key_tile * KEYS <= last) & (first < tl.max(end, 1))
    every = (key_tile * KEYS + KEYS - 1 <= first) & (last < tl.min(end, 1))
    if positions is not None:
        lowest, position = horizon(tl.load(positions + token), window), tl.load(positions + key)
        some &= tl.max(position, 1) >= tl.min(lowest, 1)
        every &= tl.min(position, 1) >= tl.max(lowest, 1)
    return some.to(tl.int32) + (some & every).to(tl.int32)


@triton.jit(do_not_specialize=["stored", "tokens", "window"])
def _plan(
    plan, ends, positions, stored, tokens, window,
    BY_KEY: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    plan_row, own = plan + tile.to(tl.int64) * WIDTH, tile + tl.arange(0, 1)
    if BY_KEY:
        reach = tl.max(tl.load(ends + tl.minimum(tile * KEYS + tl.arange(0, KEYS), tokens - 1)), 0)
        start = tl.maximum(tile * KEYS - stored, 0) * GROUP // ROWS
        stop = tl.cdiv((tl.minimum(tl.maximum(reach, stored), tokens) - stored) * GROUP, ROWS)
    else:
        start = 0
        stop = tl.minimum(stored + (tile * ROWS + ROWS - 1) // GROUP, tokens - 1) // KEYS + 1

    count = 0
    for base in range(start, stop, _PARTNERS):
        partner = base + tl.arange(0, _PARTNERS)
        previous = tl.maximum(partner - 1, 0)
        if BY_KEY:
            kind = _kinds(partner, own, ends, positions, stored, tokens, window, GROUP, ROWS, KEYS)
            before = _kinds(previous, own, ends, positions, stored, tokens, window, GROUP, ROWS, KEYS)
        else:
            kind = _kinds(own, partner, ends, positions, stored, tokens, window, GROUP, ROWS, KEYS)
            before = _kinds(own, previous, ends, positions, stored, tokens, window, GROUP, ROWS, KEYS)
        opens = (kind != tl.where(partner > start, before, HIDDEN)) & (partner < stop)
        run = count + tl.cumsum(opens.to(tl.int32), 0)
        entry = 4 * partner + tl.where(run == _MAX_RUNS, PARTIAL, kind)
        tl.store(plan_row + run, entry, mask=opens & (run <= _MAX_RUNS))
        count = tl.max(run, 0)
    count = tl.minimum(count, _MAX_RUNS)
    tl.store(plan_row, count)
    tl.store(plan_row + 1 + count, 4 * stop)


def plan(layout: dict, *, by_key: bool) -> Tensor:
    """For each tile of rows, its runs of key tiles; or for each tile of keys, its runs of row tiles."""
    rows = (layout["tokens"] - layout["stored"]) * layout["GROUP"]
    tiles = triton.cdiv(layout["tokens"], layout["KEYS"]) if by_key else triton.cdiv(rows, layout["ROWS"])
    runs = torch.empty((tiles, WIDTH.value), dtype=torch.int32, device=layout["ends"].device)
    _plan[(tiles,)](runs, **layout, BY_KEY=by_key, enable_fp_fusion=True)
    return runs
