"""What is particular to tree attention in Triton: the plan, and whether the kernels fit real chips."""

from itertools import pairwise

import pytest
import torch

from opera_kernels.kernels import tree_attention as launchers
from opera_kernels.kernels import tree_plan
from opera_kernels.ops.tree_attention import Options
from opera_kernels.reference.tree_attention import visible
from tests.ops.aot import CHIPS, compile_launches
from tests.ops.trees import ends_of, trunk_and_branches

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HIDDEN, PARTIAL, CLEAR = (kind.value for kind in (tree_plan.HIDDEN, tree_plan.PARTIAL, tree_plan.CLEAR))


def planned_and_true_kinds(ends, stored, group, window, by_key):
    """Both as [row tiles, key tiles], for tiles of 8 rows and 4 keys."""
    positions = (visible(ends).sum(1) - 1).int()
    layout = {"ends": ends.to(DEVICE), "positions": positions.to(DEVICE) if window else None, "window": window or 0}
    layout |= {"stored": stored, "tokens": len(ends), "GROUP": group, "ROWS": 8, "KEYS": 4}
    mask = visible(ends, positions, window)[stored:].repeat_interleave(group, 0).view(-1, 8, len(ends) // 4, 4)
    true = mask.any((1, 3)).int() + mask.all((1, 3))
    planned = torch.full_like(true, HIDDEN)
    plan = tree_plan.plan(layout, by_key=by_key).tolist()
    for kinds, (count, *runs) in zip(planned.T if by_key else planned, plan, strict=True):
        for entry, following in pairwise(runs[: count + 1]):
            kinds[entry // 4 : following // 4] = entry % 4
    return planned, true


@pytest.mark.parametrize("by_key", [False, True])
# A tile is judged by its bounds, which with a window is exact only if it lies within one branch.
@pytest.mark.parametrize("trunk, length, window", [(70, 13, None), (64, 16, 21)])
def test_the_plan_masks_only_at_edges_and_skips_what_nobody_sees(by_key, trunk, length, window):
    ends = trunk_and_branches(trunk, cuts=[trunk, 40 if window else 41], length=length)
    planned, true = planned_and_true_kinds(ends, stored=48, group=3, window=window, by_key=by_key)
    assert true.unique().tolist() == [HIDDEN, PARTIAL, CLEAR]
    assert torch.equal(planned, true)


def test_a_path_with_more_runs_than_the_plan_holds_is_masked_to_its_end():
    # A comb: each four tokens of the path are followed by a side branch of four.
    ends = ends_of([(4 * tooth, 8) for tooth in range(40)])
    planned, true = planned_and_true_kinds(ends, stored=312, group=1, window=None, by_key=False)
    assert torch.equal(planned[0, :61], true[0, :61])
    assert planned[0, 61:].tolist() == [PARTIAL] * 19


def launch(dtype, size, window=0, softcap=0.0, sinks=None):
    for queries, tokens, window_now in (96, 160, window), (1, 1, 1), (33, 34, window + 1):
        query = torch.empty(6, queries, size, dtype=dtype).transpose(0, 1)
        key, ends = torch.empty(tokens, 2, size, dtype=dtype), torch.empty(tokens, dtype=torch.int32)
        options, lse = Options(ends, ends if window else None, sinks, window_now, 0.1, softcap), torch.empty(queries, 6)
        launchers.forward(query, key, key, options, query, lse)
        launchers.backward(query, key, key, options, query, lse, query, query, key, key, lse)


def each_class_of_tiles():
    launch(torch.float16, 64, window=128, sinks=torch.empty(6))
    launch(torch.bfloat16, 128)
    launch(torch.bfloat16, 256, window=128, softcap=50.0)
    launch(torch.float32, 192)  # the largest float32 tiles, and a head size that is padded


def test_kernels_compile_once_for_all_token_counts_and_fit():
    sweeps = [kernel for kernel in compile_launches(each_class_of_tiles, CHIPS.values()) if kernel.name != "_plan"]
    assert [kernel.name for kernel in sweeps] == ["attend", "query_gradient", "key_gradients"] * 4 * len(CHIPS)
    assert ["mma" in kernel.ptx for kernel in sweeps] == ([True] * 9 + [False] * 3) * len(CHIPS)
    for kernel in sweeps:
        assert kernel.shared_memory <= kernel.chip.shared_memory, kernel[:5]
        # A few spilled addresses are harmless; a spilled tile takes kilobytes.
        assert kernel.spilled_bytes <= 256, kernel[:5]
