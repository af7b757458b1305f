"""Makes the ops take, on CPU tensors, the steps that they take on a GPU."""

import contextlib
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_addmm, _cast, _dot = torch.addmm, InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot


@contextlib.contextmanager
def gpu():
    with (
        mock.patch("opera_kernels.ops.rows.can_look", lambda targets: False),
        mock.patch("opera_kernels.eager.slabs._multiplies_halves", lambda device: True),
        mock.patch("torch.addmm", _addmm_as_cublas),
        interpreted_bfloat16(),
    ):
        yield


@contextlib.contextmanager
def interpreted_bfloat16():
    """Triton's interpreter holds bfloat16 as integers, which it truncates to and multiplies as integers."""
    # Lanes that a kernel discards may overflow.
    with (
        mock.patch.multiple(InterpreterBuilder, cast_impl=_rounding_cast, create_dot=_wide_dot),
        np.errstate(all="ignore"),
    ):
        yield


def _addmm_as_cublas(base, left, right, *, beta, out, out_dtype=None):
    assert left.dtype == right.dtype and base.dtype == out.dtype == (out_dtype or left.dtype)
    total = base.to(torch.float32, copy=True)
    return out.copy_(_addmm(total, left.float(), right.float(), beta=beta, out=total))


def _rounding_cast(builder, source, to):
    if (source.dtype.scalar, to.scalar) == (tl.float32, tl.bfloat16):
        rounded = torch.from_numpy(np.array(source.data)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
    if (source.dtype.scalar, to.scalar) == (tl.bfloat16, tl.float32):
        return TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return _cast(builder, source, to)


def _wide_dot(builder, left, right, *rest):
    return _dot(builder, builder.cast_impl(left, tl.float32), builder.cast_impl(right, tl.float32), *rest)
