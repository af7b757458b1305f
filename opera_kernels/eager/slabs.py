"""An LM head, one slab of the vocabulary at a time: torch's matrix products around a `token_logprobs` backend.

A slab is scored as if it were the whole vocabulary, and slabs are merged by the chain rule:

    log p(target) = log p(slab) + log p(target | slab)
    entropy = sum over slabs of p(slab) * (entropy within the slab - log p(slab))

The backward pass recomputes each slab. Products accumulate in float32, and each gradient is rounded once.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from opera_kernels.eager import onednn
from opera_kernels.eager.rows import Scores, Upstream

# A slab is about a 24th of the vocabulary: a small share of the logits' memory, yet wide enough to repay reading and
# writing the hidden states' gradient once a slab.
_SLABS = 24
# Its most rows and columns. A CPU's should stay in the last cache; an accelerator's must give each launch enough work.
_CPU_LIMITS = (1152, 2048)
_ACCELERATOR_LIMITS = (16384, 8192)
_NARROWEST = 512


class Head(NamedTuple):
    """Logits are x * scale, or cap * tanh(x * scale / cap), where x = hidden @ weight.T + bias."""

    weight_VH: Tensor
    bias_V: Tensor | None
    scale: float
    cap: float | None

    def slab(self, columns: slice) -> "Head":
        bias_C = None if self.bias_V is None else self.bias_V[columns]
        return Head(_operand(self.weight_VH[columns]), bias_C, self.scale, self.cap)

    def contiguous(self) -> "Head":
        bias_V = None if self.bias_V is None else self.bias_V.contiguous()
        return Head(self.weight_VH.contiguous(), bias_V, self.scale, self.cap)

    @property
    def squash(self) -> float | None:
        """The factor on x inside the tanh."""
        return None if self.cap is None else self.scale / self.cap

    @property
    def outer_scale(self) -> float:
        """The last factor of the logits, which the row kernels apply."""
        return self.cap or self.scale


class Gradients(NamedTuple):
    """Contiguous tensors for a backward pass to fill, or None where no gradient is wanted."""

    hidden_NH: Tensor | None
    weight_VH: Tensor | None
    bias_V: Tensor | None


# (upstream, hidden_RH, slab of the head, target_R, ignore_index) -> the gradient of x [R, C], in hidden_RH's dtype
SlabGradient = Callable[[Upstream, Tensor, Head, Tensor, int], Tensor]


def forward(
    row_kernel: ModuleType, hidden_NH: Tensor, head: Head, target_N: Tensor, ignore_index: int, entropy: bool
) -> Scores:
    height, width = slab_shape(hidden_NH, head.weight_VH)
    blocks = []
    for rows in slices(len(hidden_NH), height):
        hidden_RH, target_R = _operand(hidden_NH[rows]), target_N[rows]
        parts = []
        for columns in slices(len(head.weight_VH), width):
            x_RC, first = _project(hidden_RH, head.slab(columns)), columns.start
            parts.append(
                row_kernel.forward(x_RC[None], target_R - first, head.outer_scale, ignore_index - first, entropy)
            )
            del x_RC  # or two slabs would exist at once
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
    with _summing(gradients.hidden_NH, slice(None)) as dhidden_NH:
        for columns in slices(len(head.weight_VH), width):
            slab, first = head.slab(columns), columns.start
            with (
                _summing(gradients.weight_VH, columns) as dweight_CH,
                _summing(gradients.bias_V, columns) as dbias_C,
            ):
                for rows in slices(len(hidden_NH), height):
                    hidden_RH, target_R = hidden_NH[rows], target_N[rows] - first
                    dx_RC = slab_gradient(upstream.take(rows), hidden_RH, slab, target_R, ignore_index - first)
                    if dhidden_NH is not None:
                        _product(dx_RC, slab.weight_VH, dhidden_NH[rows], add=first > 0)
                    if dweight_CH is not None:
                        _product(dx_RC.T, hidden_RH, dweight_CH, add=rows.start > 0)
                    if dbias_C is not None:
                        dbias_C.copy_(dx_RC.sum(0, dtype=torch.float32) + (dbias_C if rows.start else 0))
                    del dx_RC


def recompute(
    row_kernel: ModuleType, upstream: Upstream, hidden_RH: Tensor, slab: Head, target_R: Tensor, ignore_index: int
) -> Tensor:
    """A `SlabGradient`, once `row_kernel` is bound."""
    x_RC = _project(hidden_RH, slab)
    slope_RC = None if slab.squash is None else x_RC.square().sub_(1).mul_(-slab.squash)
    row_kernel.backward(upstream, x_RC[None], target_R, slab.outer_scale, ignore_index, x_RC)
    if slope_RC is not None:
        x_RC.mul_(slope_RC)
    return x_RC.to(hidden_RH.dtype)


def slab_shape(hidden_NH: Tensor, weight_VH: Tensor) -> tuple[int, int]:
    """Rows and columns of the logits that exist at one time."""
    height, widest = _CPU_LIMITS if hidden_NH.is_cpu else _ACCELERATOR_LIMITS
    # Leave room for float32 copies of the slab's weights and of their gradient.
    count = _SLABS if weight_VH.dtype == torch.float32 or _multiplies_halves(weight_VH.device) else 2 * _SLABS
    # A multiple of 256 keeps every slab aligned, and made of whole tiles.
    return height, min(max(len(weight_VH) // count // 256 * 256, _NARROWEST), widest)


def slices(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]


def _project(hidden_RH: Tensor, slab: Head) -> Tensor:
    """The slab's logits in float32, short of their outer scale."""
    x_RC = hidden_RH.new_empty(len(hidden_RH), len(slab.weight_VH), dtype=torch.float32)
    _product(hidden_RH, slab.weight_VH.T, x_RC, add=False)
    if slab.bias_V is not None:
        x_RC.add_(slab.bias_V)
    return x_RC if slab.squash is None else x_RC.mul_(slab.squash).tanh_()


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


def _multiplies_halves(device: torch.device) -> bool:
    """Whether torch can multiply 16-bit matrices into a float32 result here."""
    return (
        device.type == "cuda" and torch.version.cuda is not None and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def _operand(matrix: Tensor) -> Tensor:
    return matrix if _multiplies_halves(matrix.device) else matrix.float()


def _product(left: Tensor, right: Tensor, out: Tensor, *, add: bool) -> None:
    """Write left @ right to `out`, or add it."""
    if left.dtype != out.dtype:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(add), out=out)
    elif onednn.beats_blas() and onednn.accepts(left, right):
        (out.add_ if add else out.copy_)(onednn.linear(left, right.T))
    else:
        torch.addmm(out, left, right, beta=int(add), out=out)


@contextlib.contextmanager
def _summing(gradient: Tensor | None, part: slice) -> Iterator[Tensor | None]:
    """Float32 memory in which to sum a part of `gradient`: its own, or else some that is rounded into it."""
    if gradient is None or gradient.dtype == torch.float32:
        yield None if gradient is None else gradient[part]
    else:
        total = torch.empty_like(gradient[part], dtype=torch.float32)
        yield total
        gradient[part] = total
