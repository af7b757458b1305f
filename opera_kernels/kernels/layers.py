"""A decoder layer's norm, rotary embedding and gate, each in one read of its inputs and with one rounding."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

# Elements that a program takes. With four warps, each thread has two 16-byte loads of bf16 in flight.
_BLOCK = 2048


@triton.jit(do_not_specialize=["count"])
def _rms_norm(out, x, weight, count, epsilon, SIZE: tl.constexpr, R: tl.constexpr, C: tl.constexpr):
    row_R1, column_1C = tl.program_id(0).to(tl.int64) * R + tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    place_RC, live_RC = row_R1 * SIZE + column_1C, (row_R1 < count) & (column_1C < SIZE)
    x_RC = tl.load(x + place_RC, live_RC, 0.0).to(tl.float32)
    gain_R1 = tl.rsqrt(tl.sum(x_RC * x_RC, 1, keep_dims=True) / SIZE + epsilon)
    tl.store(out + place_RC, x_RC * gain_R1 * tl.load(weight + column_1C, column_1C < SIZE).to(tl.float32), live_RC)


@triton.jit
def _rotate(outs, inputs, cos, sin, HEADS: tl.constexpr, TILES: tl.constexpr, HALF: tl.constexpr, D: tl.constexpr):
    token, element_1D = tl.program_id(0).to(tl.int64), tl.arange(0, D)[None, :]
    angle_1D, live_1D = token * 2 * HALF + element_1D, element_1D < HALF
    cos_1D, sin_1D = tl.load(cos + angle_1D, live_1D).to(tl.float32), tl.load(sin + angle_1D, live_1D).to(tl.float32)
    for i in tl.static_range(2):
        head_H1 = tl.arange(0, TILES[i])[:, None]
        place_HD, live_HD = (token * HEADS[i] + head_H1) * 2 * HALF + element_1D, (head_H1 < HEADS[i]) & live_1D
        first_HD = tl.load(inputs[i] + place_HD, live_HD).to(tl.float32)
        second_HD = tl.load(inputs[i] + place_HD + HALF, live_HD).to(tl.float32)
        tl.store(outs[i] + place_HD, first_HD * cos_1D - second_HD * sin_1D, live_HD)
        tl.store(outs[i] + place_HD + HALF, second_HD * cos_1D + first_HD * sin_1D, live_HD)


@triton.jit
def _swiglu(out, gate, up, SIZE: tl.constexpr, C: tl.constexpr):
    program, blocks = tl.program_id(0), tl.cdiv(SIZE, C)
    column_C = program % blocks * C + tl.arange(0, C)
    place_C, live_C = (program // blocks).to(tl.int64) * SIZE + column_C, column_C < SIZE
    gate_C, up_C = tl.load(gate + place_C, live_C).to(tl.float32), tl.load(up + place_C, live_C).to(tl.float32)
    tl.store(out + place_C, gate_C * tl.sigmoid(gate_C) * up_C, live_C)


def rms_norm(inputs: Tensor, weight_C: Tensor, epsilon: float) -> Tensor:
    inputs, size = inputs.contiguous(), len(weight_C)
    out, count, columns = torch.empty_like(inputs), inputs.numel() // size, triton.next_power_of_2(size)
    rows, warps = max(_BLOCK // columns, 1), 4 if columns <= _BLOCK else 8
    with torch.cuda.device_of(inputs):
        _rms_norm[(triton.cdiv(count, rows),)](
            out,
            inputs,
            weight_C.contiguous(),
            count,
            epsilon,
            size,
            rows,
            columns,
            num_warps=warps,
            enable_fp_fusion=True,
        )
    return out


def rotate(query_BHTD: Tensor, key_BHTD: Tensor, cos_BTD: Tensor, sin_BTD: Tensor) -> tuple[Tensor, Tensor]:
    """Turns elements i and i + D / 2 of each head by angle i. The second half of the angles repeats the first."""
    batch, query_heads, length, size = query_BHTD.shape
    inputs = query_BHTD.transpose(1, 2).contiguous(), key_BHTD.transpose(1, 2).contiguous()
    outs, heads = tuple(map(torch.empty_like, inputs)), (query_heads, key_BHTD.shape[1])
    angles = (x.expand(batch, length, size).contiguous() for x in (cos_BTD, sin_BTD))
    tiles, half = tuple(map(triton.next_power_of_2, heads)), size // 2
    with torch.cuda.device_of(query_BHTD):
        _rotate[(batch * length,)](
            outs, inputs, *angles, heads, tiles, half, triton.next_power_of_2(half), num_warps=2, enable_fp_fusion=True
        )
    return outs[0].transpose(1, 2), outs[1].transpose(1, 2)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate, size, columns = gate.contiguous(), gate.shape[-1], _BLOCK // 2
    out = torch.empty_like(gate)
    with torch.cuda.device_of(gate):
        _swiglu[(gate.numel() // size * triton.cdiv(size, columns),)](
            out, gate, up.contiguous(), size, columns, enable_fp_fusion=True
        )
    return out
