"""Device functions for log-softmax and gather, shared by the row kernel and the head.

A part of a row of logits x is summarised as (top, total, moment): its largest x, the sum of 2^t and the sum of t * 2^t,
where t = (x - top) * scale * log2(e).
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# The top of a part whose logits are all -inf. It is finite, so that x - top is not NaN.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _finite(t):
    """Keeps -inf out of products with 2^t, which is zero long before."""
    return tl.maximum(t, -1e4)


@triton.jit
def tanh(x):
    """Within 1e-6 of the value. The series takes over near zero, where the quotient cancels."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.0625, series, 1 - 2 / (1 + tl.exp2(x * (2 * LOG2_E))))


@triton.jit
def sums(below_top, scale, AXIS: tl.constexpr, ENTROPY: tl.constexpr):
    """The total and the moment of x - top along an axis."""
    t = below_top * (scale * LOG2_E)
    power = tl.exp2(t)
    total = tl.sum(power, AXIS)
    moment = tl.zeros_like(total)
    if ENTROPY:
        moment = tl.sum(_finite(t) * power, AXIS)
    return total, moment


@triton.jit
def raised(top, total, moment, new_top, scale):
    """A summary's total and moment, measured from a higher top."""
    drop = _finite((top - new_top) * (scale * LOG2_E))
    factor = tl.exp2(drop)
    return total * factor, (moment + drop * total) * factor


@triton.jit
def store_scores(scores, n, top, total, moment, picked, ignored, live, scale, ENTROPY: tl.constexpr):
    """Write rows `n` of a `Scores`. `picked` is the target's x."""
    logp, entropy, normaliser = scores
    logsum = tl.log(total)
    spread = tl.zeros_like(logsum)
    if ENTROPY:
        spread = logsum - moment * LN_2 / total
    tl.store(logp + n, tl.where(ignored, 0.0, (picked - top) * scale - logsum), live)
    tl.store(entropy + n, tl.where(ignored, 0.0, spread), live)
    tl.store(normaliser + 2 * n, tl.where(ignored, 0.0, top), live)
    tl.store(normaliser + 2 * n + 1, tl.where(ignored, 0.0, logsum), live)


@triton.jit
def gradient(x, is_target, n, counted, dlogp, dentropy, entropy, normaliser, scale):
    """The gradient of logits `x`, which lie in rows `n` of an `Upstream`. It is zero in rows that are not `counted`."""
    top, logsum = tl.load(normaliser + 2 * n), tl.load(normaliser + 2 * n + 1, counted, float("inf"))
    log2_p = (x - top) * (scale * LOG2_E) - logsum * LOG2_E
    hit = tl.load(dlogp + n, counted, 0.0) * scale
    factor = hit
    if dentropy is not None:
        spread = tl.load(dentropy + n, counted, 0.0) * scale
        factor = (hit + spread * tl.load(entropy + n)) + (spread * LN_2) * _finite(log2_p)
    return tl.where(is_target, hit, 0.0) - tl.exp2(log2_p) * factor
