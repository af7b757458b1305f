"""An LM head, one slab of the vocabulary at a time: torch's matrix products around a `token_logprobs` backend.

A slab is scored as if it were the whole vocabulary, and slabs are merged by the chain rule:

    log p(target) = log p(slab) + log p(target | slab)
    entropy = sum over slabs of p(slab) * (entropy within the slab - log p(slab))

The backward pass recomputes each slab. Products accumulate in float32, and each gradient is rounded once.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from opera_kernels.eager.rows import Scores, Upstream


class Head(NamedTuple):
    """Logits are x * scale, or cap * tanh(x * scale / cap), where x = hidden @ weight.T + bias."""

    weight_VH: Tensor
    bias_V: Tensor | None
    scale: float
    cap: float | None

    def slab(self, columns: slice) -> "Head":
        bias_C = None if self.bias_V is None else self.bias_V[columns]
        return Head(_operand(self.weight_VH[columns]), bias_C, self.scale, self.cap)

    @property
    def outer_scale(self) -> float:
        """The last factor of the logits, which the row kernels apply."""
        return self.cap or self.scale


class Gradients(NamedTuple):
    """Contiguous tensors for a backward pass to fill, or None where no gradient is wanted."""

    hidden_NH: Tensor | None
    weight_VH: Tensor | None
    bias_V: Tensor | None


# (upstream, hidden_RH, slab of the head, target_R, ignore_index, dx_RC) fills dx_RC, the gradient of x.
SlabGradient = Callable[[Upstream, Tensor, Head, Tensor, int, Tensor], None]


def forward(
    row_kernel: ModuleType, hidden_NH: Tensor, head: Head, target_N: Tensor, ignore_index: int, entropy: bool
) -> Scores:
    height, width = slab_shape(hidden_NH, head.weight_VH)
    buffer = hidden_NH.new_empty(height * width, dtype=torch.float32)
    blocks = []
    for rows in _slices(len(hidden_NH), height):
        hidden_RH, target_R = _operand(hidden_NH[rows]), target_N[rows]
        parts = []
        for columns in _slices(len(head.weight_VH), width):
            x_RC = _view(buffer, rows, columns)
            _project(hidden_RH, head.slab(columns), x_RC)
            first = columns.start
            parts.append(
                row_kernel.forward(x_RC[None], target_R - first, head.outer_scale, ignore_index - first, entropy)
            )
        blocks.append(_merge(parts, target_R // width, target_R == ignore_index, head.outer_scale, entropy))
    return Scores(*map(torch.cat, zip(*blocks, strict=True)))


def backward(
    slab_gradient: SlabGradient,
    upstream: Upstream,
    hidden_NH: Tensor,
    head: Head,
    target_N: Tensor,
    ignore_index: int,
    gradients: Gradients,
) -> None:
    height, width = slab_shape(hidden_NH, head.weight_VH)
    hidden_NH = _operand(hidden_NH)
    buffer = hidden_NH.new_empty(height * width)
    dhidden_NH = _accumulator(gradients.hidden_NH, slice(None))
    for columns in _slices(len(head.weight_VH), width):
        slab, first = head.slab(columns), columns.start
        dweight_CH, dbias_C = _accumulator(gradients.weight_VH, columns), _accumulator(gradients.bias_V, columns)
        for rows in _slices(len(hidden_NH), height):
            dx_RC = _view(buffer, rows, columns)
            slab_gradient(
                upstream.take(rows), hidden_NH[rows], slab, target_N[rows] - first, ignore_index - first, dx_RC
            )
            if dhidden_NH is not None:
                _product(dx_RC, slab.weight_VH, dhidden_NH[rows], add=first > 0)
            if dweight_CH is not None:
                _product(dx_RC.T, hidden_NH[rows], dweight_CH, add=rows.start > 0)
            if dbias_C is not None:
                dbias_C.copy_(dx_RC.sum(0, dtype=torch.float32) + (dbias_C if rows.start else 0))
        _round_into(gradients.weight_VH, columns, dweight_CH)
        _round_into(gradients.bias_V, columns, dbias_C)
    _round_into(gradients.hidden_NH, slice(None), dhidden_NH)


def recompute(
    row_kernel: ModuleType,
    upstream: Upstream,
    hidden_RH: Tensor,
    slab: Head,
    target_R: Tensor,
    ignore_index: int,
    dx_RC: Tensor,
) -> None:
    """A `SlabGradient`, once `row_kernel` is bound."""
    x_RC = dx_RC if dx_RC.dtype == torch.float32 else torch.empty_like(dx_RC, dtype=torch.float32)
    _project(hidden_RH, slab, x_RC)
    slope_RC = None if slab.cap is None else x_RC.square().sub_(1).mul_(-slab.scale / slab.cap)
    row_kernel.backward(upstream, x_RC[None], target_R, slab.outer_scale, ignore_index, x_RC)
    if slope_RC is not None:
        x_RC.mul_(slope_RC)
    dx_RC.copy_(x_RC)


def slab_shape(hidden_NH: Tensor, weight_VH: Tensor) -> tuple[int, int]:
    """Rows and columns of the logits that exist at one time."""
    height, width = (1024, 1024) if hidden_NH.is_cpu else (16384, 4096)
    return min(height, len(hidden_NH)), min(width, len(weight_VH))


def _project(hidden_RH: Tensor, slab: Head, x_RC: Tensor) -> None:
    """Write the slab's logits, short of their outer scale."""
    _product(hidden_RH, slab.weight_VH.T, x_RC, add=False)
    if slab.bias_V is not None:
        x_RC.add_(slab.bias_V)
    if slab.cap is not None:
        x_RC.mul_(slab.scale / slab.cap).tanh_()


def _merge(parts: list[Scores], owner_R: Tensor, ignored_R: Tensor, scale: float, entropy: bool) -> Scores:
    """The scores over a whole vocabulary, from those within its S slabs. `owner_R` is the target's slab."""
    logp_SR, entropy_SR, normaliser_SR2 = map(torch.stack, zip(*parts, strict=True))
    top_SR, logsum_SR = normaliser_SR2.unbind(2)
    top_R = top_SR.amax(0)
    mass_SR = (top_SR - top_R) * scale + logsum_SR
    logsum_R = mass_SR.logsumexp(0)
    share_SR = mass_SR - logsum_R
    # Nothing is defined within a slab whose logits are all -inf.
    void_SR = share_SR.isneginf()
    owner_1R = owner_R.clamp(0, len(parts) - 1)[None]
    logp_R = (logp_SR.masked_fill_(void_SR, 0) + share_SR).gather(0, owner_1R)[0]
    if entropy:
        entropy_R = (share_SR.exp() * (entropy_SR - share_SR)).masked_fill_(void_SR, 0).sum(0)
    else:
        entropy_R = torch.zeros_like(logp_R)
    logp_R, entropy_R, logsum_R = (value.masked_fill_(ignored_R, 0) for value in (logp_R, entropy_R, logsum_R))
    return Scores(logp_R, entropy_R, torch.stack([top_R, logsum_R], 1))


def _operand(matrix: Tensor) -> Tensor:
    """Only on a GPU can torch multiply 16-bit matrices into a float32 result."""
    return matrix if matrix.is_cuda else matrix.float()


def _product(left: Tensor, right: Tensor, out: Tensor, *, add: bool) -> None:
    """Write left @ right to the float32 matrix `out`, or add it."""
    if left.dtype == torch.float32:
        torch.addmm(out, left, right, beta=int(add), out=out)
    else:
        torch.addmm(out, left, right, torch.float32, beta=int(add), out=out)


def _accumulator(gradient: Tensor | None, part: slice) -> Tensor | None:
    """Float32 memory in which to sum a part of `gradient`: its own, if it is float32."""
    if gradient is None:
        return None
    return gradient[part] if gradient.dtype == torch.float32 else torch.empty_like(gradient[part], dtype=torch.float32)


def _round_into(gradient: Tensor | None, part: slice, accumulator: Tensor | None) -> None:
    if gradient is not None and accumulator is not None and gradient.dtype != torch.float32:
        gradient[part] = accumulator


def _slices(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _view(buffer: Tensor, rows: slice, columns: slice) -> Tensor:
    height, width = rows.stop - rows.start, columns.stop - columns.start
    return buffer[: height * width].view(height, width)
