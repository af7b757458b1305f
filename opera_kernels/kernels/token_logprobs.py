"""Log-softmax and gather in one read of the logits.

Forward, one program owns a row and sums it block by block from the left. Backward, one program owns one block.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from opera_kernels.eager.rows import Scores, Upstream
from opera_kernels.kernels.rows import LOWEST, gradient, raised, store_scores, sums

# 16 KiB a block and 256 threads: each thread has four 16-byte loads in flight.
_BLOCK_BYTES = 16384
_WARPS = 8
# Triton would otherwise compile again whenever one of these becomes 1 or a multiple of 16.
_VARYING = ["target", "length", "ignore_index"]


@triton.jit
def _row(logits, n, length, stride_b, stride_t):
    return logits + n // length * stride_b + n % length * stride_t


@triton.jit(do_not_specialize=_VARYING)
def _forward(
    scores, logits, target, length: tl.int64, vocab, stride_b: tl.int64, stride_t: tl.int64, scale, ignore_index,
    ENTROPY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    n = tl.program_id(0).to(tl.int64)
    row, word = _row(logits, n, length, stride_b, stride_t), tl.load(target + n)
    ignored = word == ignore_index
    top, total, moment = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for start in range(0, tl.where(ignored, 0, vocab), BLOCK):
        column_C = start + tl.arange(0, BLOCK)
        x_C = tl.load(row + column_C, column_C < vocab, float("-inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x_C, 0))
        old_total, old_moment = raised(top, total, moment, new_top, scale)
        block_total, block_moment = sums(x_C - new_top, scale, 0, ENTROPY)
        top, total, moment = new_top, old_total + block_total, old_moment + block_moment
    found = (word >= 0) & (word < vocab)
    picked = tl.where(found, tl.load(row + tl.where(found, word, 0)).to(tl.float32), float("nan"))
    store_scores(scores, n, top, total, moment, picked, ignored, None, scale, ENTROPY)


@triton.jit(do_not_specialize=[*_VARYING, "dlogp", "dentropy", "entropy", "normaliser"])
def _backward(
    dlogits, dlogp, dentropy, entropy, normaliser,
    logits, target, length: tl.int64, vocab, stride_b: tl.int64, stride_t: tl.int64, scale, ignore_index,
    BLOCK: tl.constexpr,
):  # fmt: skip
    n = tl.program_id(0).to(tl.int64)
    column_C = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(target + n)
    counted = word != ignore_index
    x_C = tl.load(_row(logits, n, length, stride_b, stride_t) + column_C, column_C < tl.where(counted, vocab, 0), 0.0)
    dx_C = gradient(x_C.to(tl.float32), column_C == word, n, counted, dlogp, dentropy, entropy, normaliser, scale)
    tl.store(dlogits + n * vocab + column_C, dx_C, column_C < vocab)


def forward(logits_BTV: Tensor, target_N: Tensor, scale: float, ignore_index: int, entropy: bool) -> Scores:
    scores = Scores.empty(target_N)
    with torch.cuda.device_of(logits_BTV):
        _forward[(len(target_N),)](tuple(scores), **_rows(logits_BTV, target_N, scale, ignore_index), ENTROPY=entropy)
    return scores


def backward(
    upstream: Upstream, logits_BTV: Tensor, target_N: Tensor, scale: float, ignore_index: int, dlogits_NV: Tensor
) -> None:
    """Fill `dlogits_NV`, which may be the logits' own memory."""
    rows = _rows(logits_BTV, target_N, scale, ignore_index)
    with torch.cuda.device_of(logits_BTV):
        _backward[len(target_N), triton.cdiv(rows["vocab"], rows["BLOCK"])](dlogits_NV, *upstream, **rows)


def _rows(logits_BTV: Tensor, target_N: Tensor, scale: float, ignore_index: int) -> dict:
    batch, length, vocab = logits_BTV.shape
    return {
        "logits": logits_BTV,
        "target": target_N,
        "length": length,
        "vocab": vocab,
        "stride_b": logits_BTV.stride(0) if batch > 1 else 0,
        "stride_t": logits_BTV.stride(1),
        "scale": scale,
        "ignore_index": ignore_index,
        "BLOCK": _BLOCK_BYTES // logits_BTV.itemsize,
        "num_warps": _WARPS,
        "enable_fp_fusion": True,
    }
