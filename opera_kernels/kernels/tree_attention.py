"""Tree attention in Triton: the choice of tiles, and the launch of each sweep after its plan."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import triton
from torch import Tensor

from opera_kernels.kernels import chip, tree_sweeps
from opera_kernels.kernels.tree_plan import plan

if TYPE_CHECKING:
    from opera_kernels.ops.tree_attention import Options


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


class Sweeps(NamedTuple):
    attend: Tiles
    query_gradient: Tiles
    key_gradients: Tiles


# By head size. The tile that a program owns is as large as leaves its float32 sums in registers; its partner tiles and
# their stages fill the shared memory. Nothing depends on the number of tokens.
_IN_64_KIB = {
    64: Sweeps(Tiles(128, 64, 4, 3), Tiles(64, 64, 4, 2), Tiles(32, 64, 4, 3)),
    128: Sweeps(Tiles(64, 64, 4, 2), Tiles(64, 32, 4, 2), Tiles(16, 64, 4, 2)),
    256: Sweeps(Tiles(32, 32, 4, 2), Tiles(32, 16, 4, 2), Tiles(16, 32, 8, 2)),
}
_IN_99_KIB = _IN_64_KIB | {128: Sweeps(Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3), Tiles(16, 128, 8, 3))}
_HOPPER = {
    64: Sweeps(Tiles(128, 64, 4, 3), Tiles(128, 64, 8, 3), Tiles(64, 128, 8, 3)),
    128: Sweeps(Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3), Tiles(32, 128, 8, 3)),
    256: Sweeps(Tiles(128, 32, 8, 2), Tiles(64, 32, 8, 2), Tiles(16, 64, 8, 2)),
}
# Float32 uses no tensor cores, so the operands take registers too. These fit 64 KiB.
_FLOAT32 = {
    64: Sweeps(Tiles(64, 32, 8, 1), Tiles(32, 32, 8, 1), Tiles(32, 32, 8, 1)),
    128: Sweeps(Tiles(32, 16, 8, 1), Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1)),
    256: Sweeps(Tiles(16, 16, 8, 1), Tiles(8, 16, 8, 1), Tiles(16, 8, 8, 1)),
}


def forward(query: Tensor, key: Tensor, value: Tensor, options: "Options", out: Tensor, lse: Tensor) -> None:
    _launch(tree_sweeps.attend, _sweeps(query).attend, (query, key, value), options, options.sinks_H, out, lse)


def backward(
    query: Tensor, key: Tensor, value: Tensor, options: "Options", out: Tensor, lse: Tensor, dout: Tensor, *into: Tensor
) -> None:
    dquery, dkey, dvalue, delta = into
    sweeps, heads = _sweeps(query), (query, key, value, dout)
    _launch(tree_sweeps.query_gradient, sweeps.query_gradient, heads, options, out, lse, delta, dquery)
    _launch(tree_sweeps.key_gradients, sweeps.key_gradients, heads, options, lse, delta, dkey, dvalue)


def _sweeps(query: Tensor) -> Sweeps:
    gpu = chip.of(query.device)
    if query.dtype == torch.float32:
        table = _FLOAT32
    elif gpu.capability == 90:
        table = _HOPPER
    else:
        table = _IN_99_KIB if gpu.shared_memory >= 99 * 1024 else _IN_64_KIB
    return table[max(64, triton.next_power_of_2(query.shape[2]))]


def _launch(sweep: Any, tiles: Tiles, heads: tuple[Tensor, ...], options: "Options", *rest: Tensor | None) -> None:
    (queries, query_heads, size), (tokens, key_heads, _) = heads[0].shape, heads[1].shape
    layout = {
        "ends": options.ends_S,
        "positions": options.positions_S,
        "stored": tokens - queries,
        "tokens": tokens,
        "window": options.window,
        "GROUP": query_heads // key_heads,
        "ROWS": tiles.rows,
        "KEYS": tiles.keys,
    }
    with torch.cuda.device_of(heads[0]):
        runs = plan(layout, by_key=sweep is tree_sweeps.key_gradients)
        sweep[(len(runs) * key_heads,)](
            *((x, *x.stride()[:2]) for x in heads),
            *rest,
            plan=runs,
            **layout,
            scale=options.scale,
            softcap=options.softcap or None,
            KEY_HEADS=key_heads,
            SIZE=size,
            D=max(16, triton.next_power_of_2(size)),
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            enable_fp_fusion=True,
        )
