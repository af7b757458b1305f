"""An LM head whose logits stay in registers.

A program multiplies one tile of R rows by C columns at a time. Forward, it writes each row's summary of the tile, and
a second kernel merges a row's summaries from the left. Backward, it writes the tile's gradient into a slab, which
cuBLAS multiplies into both gradients. Nothing is added atomically, so results repeat bit for bit.

Float32 inputs have no tensor-core product to fuse with. They go through cuBLAS and the row kernel, a slab at a time.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from opera_kernels.eager import slabs
from opera_kernels.eager.rows import Scores, Upstream
from opera_kernels.eager.slabs import Head
from opera_kernels.kernels import chip, token_logprobs
from opera_kernels.kernels.rows import LOWEST, gradient, raised, store_scores, sums, tanh


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    # Whether the copy engine (TMA) loads the tiles, for one resident program on each processor.
    bulk: bool


# The largest accumulator that two warp groups hold. A stage takes 48 KiB, and half a tile of gradients 32 KiB.
_LARGE = Tiles(rows=128, columns=256, depth=64, warps=8, stages=4, bulk=True)
_LARGE_NEEDS = 227 * 1024
# Fits 64 KiB. Larger chips run several of these programs on a processor, so one's sums overlap another's products.
_SMALL = Tiles(rows=128, columns=128, depth=32, warps=4, stages=4, bulk=False)
# Row tiles that sweep the vocabulary together. Their hidden states stay in L2 (16 MiB at H = 4,096), and the weight is
# read from memory once for each such band.
_BAND = tl.constexpr(16)
# The merge reads 64 bytes from each of 64 summaries at a time.
_MERGE_ROWS, _MERGE_TILES = tl.constexpr(16), tl.constexpr(64)
# Triton would otherwise compile again whenever one of these becomes 1 or a multiple of 16.
_VARYING = ["target", "count", "ignore_index"]


@triton.jit
def _corner(tile, count, vocab, R: tl.constexpr, C: tl.constexpr):
    """A tile's first row and first column."""
    band_tiles = _BAND * tl.cdiv(vocab, C)
    first = tile // band_tiles * _BAND
    height = tl.minimum(tl.cdiv(count, R) - first, _BAND)
    return (first + tile % band_tiles % height) * R, tile % band_tiles // height * C


@triton.jit
def _load(matrix, first, length, k, H: tl.constexpr, ROWS: tl.constexpr, K: tl.constexpr, BULK: tl.constexpr):
    """[ROWS, K] of a contiguous matrix [length, H]. Columns past its edge are zero; such rows are to be discarded."""
    if BULK:
        block = matrix.load([first, k])
    else:
        row = tl.minimum(first + tl.arange(0, ROWS), length - 1).to(tl.int64)
        depth = k + tl.arange(0, K)[None, :]
        pointers = matrix + row[:, None] * H + depth
        block = tl.load(pointers) if H % K == 0 else tl.load(pointers, depth < H, 0.0)
    return block


@triton.jit
def _logits(
    hidden, weight, bias, row, column, count, vocab, squash,
    H: tl.constexpr, R: tl.constexpr, C: tl.constexpr, K: tl.constexpr, BULK: tl.constexpr,
):  # fmt: skip
    """A tile of logits, short of their outer scale."""
    x_RC = tl.zeros((R, C), tl.float32)
    for k in range(0, H, K):
        hidden_RK = _load(hidden, row, count, k, H, R, K, BULK)
        weight_CK = _load(weight, column, vocab, k, H, C, K, BULK)
        x_RC = tl.dot(hidden_RK, weight_CK.T, x_RC)
    if bias is not None:
        column_C = column + tl.arange(0, C)
        x_RC += tl.load(bias + column_C, column_C < vocab, 0.0).to(tl.float32)[None, :]
    if squash is not None:
        x_RC = tanh(x_RC * squash)
    return x_RC


@triton.jit
def _lane(word_R, column, C: tl.constexpr):
    """Where in the tile each row's target lies, or -1."""
    return tl.where((word_R >= column) & (word_R < column + C), word_R - column, -1).to(tl.int32)


@triton.jit(do_not_specialize=["target", "count"])
def _summarise(
    summaries, picked, hidden, weight, bias, target, count, vocab, squash, scale,
    ENTROPY: tl.constexpr, H: tl.constexpr, R: tl.constexpr, C: tl.constexpr, K: tl.constexpr, BULK: tl.constexpr,
):  # fmt: skip
    for tile in tl.range(tl.program_id(0), tl.cdiv(count, R) * tl.cdiv(vocab, C), tl.num_programs(0), flatten=BULK):
        row, column = _corner(tile, count, vocab, R, C)
        x_RC = _logits(hidden, weight, bias, row, column, count, vocab, squash, H, R, C, K, BULK)
        row_R, lane_C = row + tl.arange(0, R), tl.arange(0, C)
        live_R = row_R < count
        lane_R = _lane(tl.load(target + row_R, live_R, -1), column, C)
        tl.store(picked + row_R, tl.sum(tl.where(lane_C[None, :] == lane_R[:, None], x_RC, 0.0), 1), lane_R >= 0)
        x_RC = tl.where(lane_C[None, :] < vocab - column, x_RC, float("-inf"))
        top_R = tl.maximum(tl.max(x_RC, 1), LOWEST)
        total_R, moment_R = sums(x_RC - top_R[:, None], scale, 1, ENTROPY)
        place_R = summaries + (column // C).to(tl.int64) * 3 * count + row_R
        tl.store(place_R, top_R, live_R)
        tl.store(place_R + count, total_R, live_R)
        if ENTROPY:
            tl.store(place_R + 2 * count, moment_R, live_R)


@triton.jit(do_not_specialize=_VARYING)
def _merge(scores, summaries, picked, target, count, vocab, parts, scale, ignore_index, ENTROPY: tl.constexpr):
    row_R = tl.program_id(0) * _MERGE_ROWS + tl.arange(0, _MERGE_ROWS)
    live_R = row_R < count
    top_R = tl.full((_MERGE_ROWS,), LOWEST, tl.float32)
    total_R, moment_R = tl.zeros_like(top_R), tl.zeros_like(top_R)
    for start in range(0, parts, _MERGE_TILES):
        tile_S1 = start + tl.arange(0, _MERGE_TILES)[:, None]
        place_SR = summaries + tile_S1.to(tl.int64) * 3 * count + row_R[None, :]
        live_SR = (tile_S1 < parts) & live_R[None, :]
        top_SR, total_SR = tl.load(place_SR, live_SR, LOWEST), tl.load(place_SR + count, live_SR, 0.0)
        moment_SR = tl.load(place_SR + 2 * count, live_SR, 0.0) if ENTROPY else tl.zeros_like(total_SR)
        new_top_R = tl.maximum(top_R, tl.max(top_SR, 0))
        total_R, moment_R = raised(top_R, total_R, moment_R, new_top_R, scale)
        total_SR, moment_SR = raised(top_SR, total_SR, moment_SR, new_top_R[None, :], scale)
        top_R, total_R, moment_R = new_top_R, total_R + tl.sum(total_SR, 0), moment_R + tl.sum(moment_SR, 0)
    word_R = tl.load(target + row_R, live_R, -1)
    picked_R = tl.load(picked + row_R, (word_R >= 0) & (word_R < vocab), float("nan"))
    store_scores(scores, row_R, top_R, total_R, moment_R, picked_R, word_R == ignore_index, live_R, scale, ENTROPY)


@triton.jit(do_not_specialize=_VARYING)
def _differentiate(
    dx, dlogp, dentropy, entropy, normaliser, ignore_index, hidden, weight, bias, target, count, vocab, squash, scale,
    H: tl.constexpr, R: tl.constexpr, C: tl.constexpr, K: tl.constexpr, BULK: tl.constexpr,
):  # fmt: skip
    for tile in tl.range(tl.program_id(0), tl.cdiv(count, R) * tl.cdiv(vocab, C), tl.num_programs(0), flatten=BULK):
        row, column = _corner(tile, count, vocab, R, C)
        x_RC = _logits(hidden, weight, bias, row, column, count, vocab, squash, H, R, C, K, BULK)
        row_R1, lane_1C = row + tl.arange(0, R)[:, None], tl.arange(0, C // 2)[None, :]
        n_R1 = tl.minimum(row_R1, count - 1)
        word_R1 = tl.load(target + n_R1)
        lane_R1, counted_R1 = _lane(word_R1, column, C), word_R1 != ignore_index
        # Half a tile at a time needs fewer registers, and half the shared memory on its way out.
        halves = x_RC.reshape(R, 2, C // 2).permute(0, 2, 1).split()
        for half in tl.static_range(2):
            x, first = halves[half], column + half * (C // 2)
            is_target = lane_1C == lane_R1 - half * (C // 2)
            grad = gradient(x, is_target, n_R1, counted_R1, dlogp, dentropy, entropy, normaliser, scale)
            if squash is not None:
                grad *= squash * (1 - x * x)
            if BULK:
                dx.store([row, first], grad.to(dx.dtype))
            else:  # A slab has fewer than 2^31 elements.
                tl.store(dx + (row_R1 * vocab + first + lane_1C), grad, (row_R1 < count) & (first + lane_1C < vocab))


def forward(hidden_NH: Tensor, head: Head, target_N: Tensor, ignore_index: int, entropy: bool) -> Scores:
    if hidden_NH.dtype == torch.float32:
        return slabs.forward(token_logprobs, hidden_NH, head, target_N, ignore_index, entropy)
    scores, count, vocab = Scores.empty(target_N), len(target_N), len(head.weight_VH)
    hidden_NH, head = hidden_NH.contiguous(), head.contiguous()
    tiles = _tiles(head, hidden_NH)
    grid, product = _product(hidden_NH, head, target_N, tiles)
    parts = triton.cdiv(vocab, tiles.columns)
    # Three floats for every 128 or 256 logits.
    summaries_S3N, picked_N = scores.logp_N.new_empty(parts, 3, count), torch.empty_like(scores.logp_N)
    with torch.cuda.device_of(hidden_NH):
        _summarise[grid](summaries_S3N, picked_N, **product, ENTROPY=entropy)
        _merge[(triton.cdiv(count, _MERGE_ROWS.value),)](
            tuple(scores),
            summaries_S3N,
            picked_N,
            target_N,
            count,
            vocab,
            parts,
            head.outer_scale,
            ignore_index,
            entropy,
            enable_fp_fusion=True,
        )
    return scores


def slab_gradient(upstream: Upstream, hidden_RH: Tensor, slab: Head, target_R: Tensor, ignore_index: int) -> Tensor:
    if hidden_RH.dtype == torch.float32:
        return slabs.recompute(token_logprobs, upstream, hidden_RH, slab, target_R, ignore_index)
    hidden_RH, slab = hidden_RH.contiguous(), slab.contiguous()
    dx_RC = hidden_RH.new_empty(len(hidden_RH), len(slab.weight_VH))
    tiles = _tiles(slab, hidden_RH, dx_RC)
    grid, product = _product(hidden_RH, slab, target_R, tiles)
    with torch.cuda.device_of(hidden_RH):
        _differentiate[grid](_blocks(dx_RC, tiles.rows, tiles.columns // 2, tiles), *upstream, ignore_index, **product)
    return dx_RC


backward = partial(slabs.backward, slab_gradient)


def _tiles(head: Head, *matrices: Tensor) -> Tiles:
    """The number of rows plays no part, so a row's result does not depend on its neighbours."""
    gpu = chip.of(head.weight_VH.device)
    aligned = all(m.data_ptr() % 16 == 0 and m.shape[1] * m.itemsize % 16 == 0 for m in (head.weight_VH, *matrices))
    # A bias or a soft cap needs registers of its own, so each thread takes half as many logits.
    plain = head.bias_V is None and head.cap is None
    if aligned and gpu.capability >= 90 and gpu.shared_memory >= _LARGE_NEEDS:
        return _LARGE if plain else _LARGE._replace(columns=128)
    return _SMALL if plain else _SMALL._replace(warps=8)


def _blocks(matrix: Tensor, rows: int, columns: int, tiles: Tiles) -> Tensor | TensorDescriptor:
    """A contiguous matrix, in the form in which a kernel with these tiles takes it."""
    return TensorDescriptor(matrix, list(matrix.shape), [matrix.shape[1], 1], [rows, columns]) if tiles.bulk else matrix


def _product(hidden_NH: Tensor, head: Head, target_N: Tensor, tiles: Tiles) -> tuple[tuple[int], dict]:
    """The grid and the arguments of a kernel that computes logits."""
    (count, width), vocab = hidden_NH.shape, len(head.weight_VH)
    programs = triton.cdiv(count, tiles.rows) * triton.cdiv(vocab, tiles.columns)
    return (min(programs, chip.of(hidden_NH.device).processors) if tiles.bulk else programs,), {
        "hidden": _blocks(hidden_NH, tiles.rows, tiles.depth, tiles),
        "weight": _blocks(head.weight_VH, tiles.columns, tiles.depth, tiles),
        "bias": head.bias_V,
        "target": target_N,
        "count": count,
        "vocab": vocab,
        "squash": head.squash,
        "scale": head.outer_scale,
        "H": width,
        "R": tiles.rows,
        "C": tiles.columns,
        "K": tiles.depth,
        "BULK": tiles.bulk,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
        "enable_fp_fusion": True,
    }
