"""The three sweeps of tree attention: the output, the queries' gradient, and the keys' and values' gradients.

A program owns one tile of one key head, and visits the partner tiles that its plan lists: the clear ones first, with
no mask, then the partly visible ones. Nothing is added atomically, so results repeat bit for bit. Softmax runs in
base 2 and float32.

Axes: R a tile's rows, C its keys, D the head size rounded up to a power of two. Query, key, value and dout each arrive
as (pointer, stride by token, stride by head); every other tensor is contiguous.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opera_kernels.kernels.rows import LOG2_E, tanh
from opera_kernels.kernels.tree_plan import CLEAR, PARTIAL, WIDTH, horizon, run_bounds

# The maximum of a row that has seen nothing yet. It is finite, so that exp2(-inf - FLOOR) is 0.
FLOOR = tl.constexpr(-1e30)
# Float32 products would otherwise be rounded to TF32. Half precision uses the tensor cores regardless.
EXACT = tl.constexpr("ieee")


@triton.jit
def _rows(tile, key_head, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """The query and the query head of each row of a tile."""
    row_R = tile * ROWS + tl.arange(0, ROWS)
    return row_R // GROUP, key_head * GROUP + row_R % GROUP


@triton.jit
def _load(heads, token, head, live, SIZE: tl.constexpr, D: tl.constexpr):
    pointer, stride_token, stride_head = heads
    element_D = tl.arange(0, D)
    start = pointer + token.to(tl.int64) * stride_token + head.to(tl.int64) * stride_head
    mask = live[:, None]
    if SIZE < D:
        mask &= element_D[None, :] < SIZE
    return tl.load(start[:, None] + element_D[None, :], mask=mask, other=0.0)


@triton.jit
def _store(pointer, vector, tile, live, SIZE: tl.constexpr, D: tl.constexpr):
    element_D = tl.arange(0, D)
    mask = live[:, None] & (element_D[None, :] < SIZE)
    tl.store(pointer + vector[:, None] * SIZE + element_D[None, :], tile.to(pointer.dtype.element_ty), mask=mask)


@triton.jit
def _scores(left, right, scale, softcap):
    """Two factors whose product is the scores in base 2. Kept apart, the scalar fuses with the subtraction after it."""
    score = tl.dot(left, tl.trans(right), input_precision=EXACT)
    gain = scale * LOG2_E
    if softcap is not None:
        score = tanh(score * (scale / softcap))
        gain = softcap * LOG2_E
    return score, gain


@triton.jit
def _sees(token, key, ends, positions, tokens, window):
    """The mask, for tokens and keys that broadcast against each other."""
    sees = (key <= token) & (token < tl.load(ends + key, mask=key < tokens, other=0))
    if positions is not None:
        lowest = horizon(tl.load(positions + token, mask=token < tokens, other=0), window)
        sees &= tl.load(positions + key, mask=key < tokens, other=0) >= lowest
    return sees


@triton.jit
def _score_gradient(weight, dweight, delta, score, softcap):
    dscore = weight * (dweight - delta)
    if softcap is not None:
        dscore *= 1 - score * score
    return dscore


@triton.jit(do_not_specialize=["stored", "tokens", "window"])
def attend(
    query, key, value, sinks, out, lse,
    plan, ends, positions, stored, tokens, window, scale, softcap,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    # Later tiles of a sequence have more keys, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, key_head = program // KEY_HEADS, program % KEY_HEADS
    query_R, head_R = _rows(tile, key_head, GROUP, ROWS)
    live_R = query_R < tokens - stored
    query_RD = _load(query, query_R, head_R, live_R, SIZE, D)

    out_RD = tl.zeros((ROWS, D), tl.float32)
    top_R, total_R = tl.full((ROWS,), FLOOR, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        sink_R = tl.load(sinks + head_R) * LOG2_E
        top_R = tl.maximum(top_R, sink_R)
        total_R = tl.exp2(sink_R - top_R)

    plan_row = plan + tile.to(tl.int64) * WIDTH
    for kind in tl.static_range(CLEAR, PARTIAL - 1, -1):
        for run in range(tl.load(plan_row)):
            start, stop = run_bounds(plan_row, run, kind)
            for partner in range(start, stop):
                key_C = partner * KEYS + tl.arange(0, KEYS)
                key_CD = _load(key, key_C, key_head, key_C < tokens, SIZE, D)
                score_RC, gain = _scores(query_RD, key_CD, scale, softcap)
                if kind == PARTIAL:
                    sees_RC = _sees(stored + query_R[:, None], key_C[None, :], ends, positions, tokens, window)
                    score_RC = tl.where(sees_RC, score_RC, -float("inf"))
                new_top_R = tl.maximum(top_R, tl.max(score_RC, 1) * gain)
                weight_RC, shrink_R = tl.exp2(score_RC * gain - new_top_R[:, None]), tl.exp2(top_R - new_top_R)
                top_R, total_R = new_top_R, total_R * shrink_R + tl.sum(weight_RC, 1)
                value_CD = _load(value, key_C, key_head, key_C < tokens, SIZE, D)
                out_RD *= shrink_R[:, None]
                out_RD = tl.dot(weight_RC.to(value_CD.dtype), value_CD, out_RD, input_precision=EXACT)

    total_R = tl.where(total_R == 0, 1.0, total_R)
    vector_R = query_R.to(tl.int64) * (KEY_HEADS * GROUP) + head_R
    _store(out, vector_R, out_RD / total_R[:, None], live_R, SIZE, D)
    tl.store(lse + vector_R, (top_R + tl.log2(total_R)) / LOG2_E, mask=live_R)


@triton.jit(do_not_specialize=["stored", "tokens", "window"])
def query_gradient(
    query, key, value, dout, out, lse, delta, dquery,
    plan, ends, positions, stored, tokens, window, scale, softcap,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Also writes delta = sum(dout * out), which `key_gradients` reads."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, key_head = program // KEY_HEADS, program % KEY_HEADS
    query_R, head_R = _rows(tile, key_head, GROUP, ROWS)
    live_R = query_R < tokens - stored
    vector_R = query_R.to(tl.int64) * (KEY_HEADS * GROUP) + head_R
    query_RD = _load(query, query_R, head_R, live_R, SIZE, D)
    dout_RD = _load(dout, query_R, head_R, live_R, SIZE, D)
    out_RD = _load((out, KEY_HEADS * GROUP * SIZE, SIZE), query_R, head_R, live_R, SIZE, D)
    delta_R = tl.sum(dout_RD.to(tl.float32) * out_RD.to(tl.float32), 1)
    tl.store(delta + vector_R, delta_R, mask=live_R)
    lse_R = tl.load(lse + vector_R, mask=live_R, other=0.0) * LOG2_E

    dquery_RD = tl.zeros((ROWS, D), tl.float32)
    plan_row = plan + tile.to(tl.int64) * WIDTH
    for kind in tl.static_range(CLEAR, PARTIAL - 1, -1):
        for run in range(tl.load(plan_row)):
            start, stop = run_bounds(plan_row, run, kind)
            for partner in range(start, stop):
                key_C = partner * KEYS + tl.arange(0, KEYS)
                key_CD = _load(key, key_C, key_head, key_C < tokens, SIZE, D)
                value_CD = _load(value, key_C, key_head, key_C < tokens, SIZE, D)
                score_RC, gain = _scores(query_RD, key_CD, scale, softcap)
                exponent_RC = score_RC * gain - lse_R[:, None]
                if kind == PARTIAL:
                    sees_RC = _sees(stored + query_R[:, None], key_C[None, :], ends, positions, tokens, window)
                    exponent_RC = tl.where(sees_RC, exponent_RC, -float("inf"))
                weight_RC = tl.exp2(exponent_RC)
                dweight_RC = tl.dot(dout_RD, tl.trans(value_CD), input_precision=EXACT)
                dscore_RC = _score_gradient(weight_RC, dweight_RC, delta_R[:, None], score_RC, softcap)
                dquery_RD = tl.dot(dscore_RC.to(key_CD.dtype), key_CD, dquery_RD, input_precision=EXACT)
    _store(dquery, vector_R, dquery_RD * scale, live_R, SIZE, D)


@triton.jit(do_not_specialize=["stored", "tokens", "window"])
def key_gradients(
    query, key, value, dout, lse, delta, dkey, dvalue,
    plan, ends, positions, stored, tokens, window, scale, softcap,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    tile, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    key_C = tile * KEYS + tl.arange(0, KEYS)
    live_C = key_C < tokens
    key_CD = _load(key, key_C, key_head, live_C, SIZE, D)
    value_CD = _load(value, key_C, key_head, live_C, SIZE, D)

    dkey_CD, dvalue_CD = tl.zeros((KEYS, D), tl.float32), tl.zeros((KEYS, D), tl.float32)
    plan_row = plan + tile.to(tl.int64) * WIDTH
    for kind in tl.static_range(CLEAR, PARTIAL - 1, -1):
        for run in range(tl.load(plan_row)):
            start, stop = run_bounds(plan_row, run, kind)
            for partner in range(start, stop):
                # A row past the last query loads zeros for `dout` and `delta`, and so adds nothing.
                query_R, head_R = _rows(partner, key_head, GROUP, ROWS)
                live_R = query_R < tokens - stored
                vector_R = query_R.to(tl.int64) * (KEY_HEADS * GROUP) + head_R
                query_RD = _load(query, query_R, head_R, live_R, SIZE, D)
                dout_RD = _load(dout, query_R, head_R, live_R, SIZE, D)
                lse_R = tl.load(lse + vector_R, mask=live_R, other=0.0) * LOG2_E
                delta_R = tl.load(delta + vector_R, mask=live_R, other=0.0)
                score_CR, gain = _scores(key_CD, query_RD, scale, softcap)
                exponent_CR = score_CR * gain - lse_R[None, :]
                if kind == PARTIAL:
                    sees_CR = _sees(stored + query_R[None, :], key_C[:, None], ends, positions, tokens, window)
                    exponent_CR = tl.where(sees_CR, exponent_CR, -float("inf"))
                weight_CR = tl.exp2(exponent_CR)
                dvalue_CD = tl.dot(weight_CR.to(dout_RD.dtype), dout_RD, dvalue_CD, input_precision=EXACT)
                dweight_CR = tl.dot(value_CD, tl.trans(dout_RD), input_precision=EXACT)
                dscore_CR = _score_gradient(weight_CR, dweight_CR, delta_R[None, :], score_CR, softcap)
                dkey_CD = tl.dot(dscore_CR.to(query_RD.dtype), query_RD, dkey_CD, input_precision=EXACT)

    vector_C = key_C.to(tl.int64) * KEY_HEADS + key_head
    _store(dkey, vector_C, dkey_CD * scale, live_C, SIZE, D)
    _store(dvalue, vector_C, dvalue_CD, live_C, SIZE, D)
