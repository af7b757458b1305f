"""Causal attention over a packed prefix tree: checks, registration and autograd."""

from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opera_kernels.ops import backends, rows

MAX_HEAD_SIZE = 256


class Options(NamedTuple):
    """What a backend gets besides the heads. The tensors are contiguous; a window or soft cap of 0 is none."""

    ends_S: Tensor
    positions_S: Tensor | None
    sinks_H: Tensor | None
    window: int
    scale: float
    softcap: float


def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ends: Tensor,
    *,
    positions: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention [T, Hq, D] of each query to itself and its ancestors, in a tree packed in depth-first preorder.

    Query t is token i = S - T + t, and it sees key j if j <= i < ends[j]. A prompt of two tokens with two
    continuations, of two tokens and of one, has ends = [5, 5, 4, 4, 5].

    Args:
        query: [T, Hq, D], the last T tokens. float32, bfloat16 or float16, with any strides.
        key, value: [S, Hkv, D], all S >= T tokens. Hkv divides Hq.
        ends: int32 [S], one past each token's last descendant. It may exceed S.
        positions: int32 [S], which only `window` reads. By default, each token's depth in the tree.
        window: also require positions[i] - positions[j] < window.
        scale: the factor on the scores, by default D ** -0.5.
        softcap: turn each scaled score s into softcap * tanh(s / softcap).
        sinks: [Hq], one more logit in each head's softmax, which has no value.
    """
    tensors = {"query": query, "key": key, "value": value, "ends": ends, "positions": positions, "sinks": sinks}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) and (tensor is not None or name not in ("positions", "sinks")):
            raise TypeError(f"expected {name} to be a tensor, got {type(tensor).__name__}")
    if window is not None and not isinstance(window, Integral):
        raise TypeError(f"expected an integer window, got {window!r}")
    query, key, value = map(rows.autocast, (query, key, value))
    return _forward(query, key, value, ends, positions, sinks, window, scale, softcap)[0]


def _depths(ends_S: Tensor) -> Tensor:
    """A token's ancestors are the tokens before it, less those whose subtrees have closed."""
    tokens = len(ends_S)
    closing_S = ends_S.new_zeros(tokens + 1).index_add(0, ends_S.clamp(0, tokens), torch.ones_like(ends_S))[:tokens]
    return (1 - closing_S).cumsum(0, dtype=torch.int32) - 1


def _whole_heads(x: Tensor) -> Tensor:
    """Kernels take any stride by token and by head, but load a head's elements as vectors."""
    return x if x.stride(2) == 1 else x.contiguous()


def _check_layout(name: str, layout: Tensor, key: Tensor) -> None:
    if layout.dtype != torch.int32:
        raise TypeError(f"expected int32 {name}, got {layout.dtype}")
    if layout.shape != key.shape[:1]:
        raise ValueError(f"expected {name} of shape {list(key.shape[:1])}, one for each key, got {list(layout.shape)}")


def _check_heads(query: Tensor, key: Tensor, value: Tensor) -> None:
    if query.ndim != 3 or key.ndim != 3 or value.shape != key.shape or query.shape[2] != key.shape[2]:
        shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
        raise ValueError(f"expected query [T, Hq, D], key [S, Hkv, D] and value [S, Hkv, D], got {shapes}")
    (queries, heads, size), (tokens, key_heads, _) = query.shape, key.shape
    if queries > tokens:
        raise ValueError(f"expected a key for every query, got {tokens} keys and {queries} queries")
    if not 0 < key_heads <= heads or heads % key_heads:
        raise ValueError(f"expected the query heads to be a multiple of the key heads, got {heads} and {key_heads}")
    if not 0 < size <= MAX_HEAD_SIZE:
        raise ValueError(f"expected a head size from 1 to {MAX_HEAD_SIZE}, got {size}")
    if query.dtype not in rows.FLOATS or not query.dtype == key.dtype == value.dtype:
        dtypes = f"{query.dtype}, {key.dtype}, {value.dtype}"
        raise TypeError(f"expected query, key and value all in float32, bfloat16 or float16, got {dtypes}")


def _check_devices(query: Tensor, **others: Tensor | None) -> None:
    for name, tensor in others.items():
        if tensor is not None and tensor.device != query.device:
            raise ValueError(f"expected {name} on the query's device, {query.device}, got {tensor.device}")


def _checked_options(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ends: Tensor,
    positions: Tensor | None,
    sinks: Tensor | None,
    window: int | None,
    scale: float | None,
    softcap: float | None,
) -> Options:
    """Runs inside the ops, so that a direct call through torch.ops cannot hand a kernel a wrong shape either."""
    _check_heads(query, key, value)
    _check_layout("ends", ends, key)
    if positions is not None:
        _check_layout("positions", positions, key)
    if sinks is not None and (sinks.shape != query.shape[1:2] or not sinks.is_floating_point()):
        raise ValueError(f"expected floating sinks of shape [{query.shape[1]}], got {sinks.dtype} {list(sinks.shape)}")
    _check_devices(query, key=key, value=value, ends=ends, positions=positions, sinks=sinks)
    if window is not None and window < 1:
        raise ValueError(f"expected a window of at least 1, got {window}")
    rows.check_factors(scale=scale, softcap=softcap)
    return Options(
        ends_S=ends.contiguous(),
        positions_S=None if window is None else _depths(ends) if positions is None else positions.contiguous(),
        sinks_H=None if sinks is None else sinks.float().contiguous(),
        window=min(window or 0, 2**31 - 1),
        scale=scale or query.shape[2] ** -0.5,
        softcap=softcap or 0.0,
    )


@torch.library.custom_op("opera_kernels::tree_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ends: Tensor,
    positions: Tensor | None,
    sinks: Tensor | None,
    window: int | None,
    scale: float | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    options = _checked_options(query, key, value, ends, positions, sinks, window, scale, softcap)
    query, key, value = map(_whole_heads, (query, key, value))
    out_THD, lse_TH = _results(query)
    if len(query):
        backends.implementation("tree_attention", query.device).forward(query, key, value, options, out_THD, lse_TH)
    return out_THD, lse_TH


@_forward.register_fake
def _forward_fake(query: Tensor, key: Tensor, value: Tensor, ends: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    # One meta tensor among real ones also leads here, and would give a real result that nothing has written.
    _check_devices(query, key=key, value=value, ends=ends, positions=rest[0], sinks=rest[1])
    return _results(query)


def _results(query: Tensor) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)


@torch.library.custom_op("opera_kernels::tree_attention_backward", mutates_args=())
def _backward(
    dout: Tensor,
    out: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ends: Tensor,
    positions: Tensor | None,
    sinks: Tensor | None,
    window: int | None,
    scale: float | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of query, key and value, and delta = sum(dout * out) [T, Hq], which gives that of the sinks."""
    options = _checked_options(query, key, value, ends, positions, sinks, window, scale, softcap)
    expected = [(query.shape, query.dtype), (query.shape, query.dtype), (query.shape[:2], torch.float32)]
    got = [(x.shape, x.dtype) for x in (dout, out, lse)]
    if got != expected or any(x.device != query.device for x in (dout, out, lse)):
        raise ValueError(f"expected dout, out and lse as {expected} on {query.device}, got {got}")
    query, key, value, dout = map(_whole_heads, (query, key, value, dout))
    dquery, dkey, dvalue, delta = _gradients(dout, out, lse, query, key)
    if not len(query):
        return dquery, dkey.zero_(), dvalue.zero_(), delta
    backends.implementation("tree_attention", query.device).backward(
        query, key, value, options, out.contiguous(), lse.contiguous(), dout, dquery, dkey, dvalue, delta
    )
    return dquery, dkey, dvalue, delta


@_backward.register_fake
def _gradients(
    dout: Tensor, out: Tensor, lse: Tensor, query: Tensor, key: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), key.new_empty(key.shape), lse.new_empty(lse.shape)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.scalars = inputs[6:]


def _grad(ctx: Any, dout_THD: Tensor, _dlse_TH: Tensor) -> tuple[Tensor | None, ...]:
    _, lse_TH, *_, sinks_H = saved = ctx.saved_tensors
    dquery, dkey, dvalue, delta_TH = _backward(dout_THD, *saved, *ctx.scalars)
    dsinks_H = None
    if ctx.needs_input_grad[5]:
        dsinks_H = -((sinks_H - lse_TH).exp() * delta_TH).sum(0).to(sinks_H.dtype)
    return dquery, dkey, dvalue, None, None, dsinks_H, None, None, None


_forward.register_autograd(_grad, setup_context=_save)
