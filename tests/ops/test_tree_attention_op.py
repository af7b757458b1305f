"""Tree attention as a torch op: registration, compilation and refusals."""

import re

import pytest
import torch

from opera_kernels.ops.tree_attention import tree_attention
from tests.ops.trees import assert_matches, ends_of, heads, trunk_and_branches

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_opcheck(device):
    with torch.device(device):
        leaves = [x.transpose(0, 1).contiguous().transpose(0, 1).requires_grad_() for x in heads(5, 9)]
        layout = trunk_and_branches(6, cuts=[2], length=3), torch.arange(9, dtype=torch.int32)
        sinks = torch.randn(4, requires_grad=True)
    torch.library.opcheck(torch.ops.opera_kernels.tree_attention, (*leaves, *layout, sinks, 4, 0.3, 2.0))


@pytest.mark.parametrize("device", DEVICES)
def test_compiles_once_for_all_token_counts(device):
    compiled = torch.compile(tree_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for queries, trunk, stance in (5, 6, "default"), (21, 33, "fail_on_recompile"), (12, 9, "fail_on_recompile"):
        with torch.device(device), torch.compiler.set_stance(stance):
            ends, sinks = trunk_and_branches(trunk, cuts=[2], length=3), torch.randn(4)
            assert_matches(*heads(queries, trunk + 3), ends, compiled, window=3, softcap=2.0, sinks=sinks)


@pytest.mark.gpu
def test_never_waits_for_the_gpu_and_runs_on_the_callers_stream():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    with device, torch.cuda.stream(torch.cuda.Stream(device)):
        inputs, ends = [x.requires_grad_() for x in heads(200, 300)], trunk_and_branches(250, cuts=[99], length=50)
        assert_matches(*inputs, ends, window=40)
        torch.cuda.set_sync_debug_mode("error")
        try:
            tree_attention(*inputs, ends, window=40).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"query": torch.zeros(1, 3, 4, 16)}, ValueError, "got [1, 3, 4, 16], [5, 2, 16], [5, 2, 16]"),
        ({"value": torch.zeros(4, 2, 16)}, ValueError, "got [3, 4, 16], [5, 2, 16], [4, 2, 16]"),
        ({"query": torch.zeros(3, 4, 8)}, ValueError, "got [3, 4, 8], [5, 2, 16]"),
        ({"query": torch.zeros(6, 4, 16)}, ValueError, "5 keys and 6 queries"),
        ({"query": torch.zeros(3, 3, 16)}, ValueError, "multiple of the key heads, got 3 and 2"),
        (dict.fromkeys(["query", "key", "value"], torch.zeros(5, 1, 257)), ValueError, "from 1 to 256, got 257"),
        ({"key": torch.zeros(5, 2, 16).half()}, TypeError, "got torch.float32, torch.float16, torch.float32"),
        (dict.fromkeys(["query", "key", "value"], torch.zeros(5, 1, 8).double()), TypeError, "got torch.float64"),
        ({"ends": [5] * 5}, TypeError, "ends to be a tensor, got list"),
        ({"ends": torch.full((5,), 5)}, TypeError, "int32 ends, got torch.int64"),
        ({"ends": torch.full((5,), 5.0), "window": 2}, TypeError, "int32 ends, got torch.float32"),
        ({"ends": ends_of([(0, 3)])}, ValueError, "ends of shape [5], one for each key, got [3]"),
        ({"ends": ends_of([(0, 5)]).to("meta")}, ValueError, "ends on the query's device, cpu, got meta"),
        ({"positions": ends_of([(0, 3)]), "window": 2}, ValueError, "positions of shape [5]"),
        ({"sinks": torch.zeros(2)}, ValueError, "sinks of shape [4], got torch.float32 [2]"),
        ({"sinks": [0.0] * 4}, TypeError, "sinks to be a tensor, got list"),
        ({"window": 0}, ValueError, "window of at least 1, got 0"),
        ({"window": 2.5}, TypeError, "integer window, got 2.5"),
        ({"scale": float("nan")}, ValueError, "scale to be positive, from 1e-24 to 1e24, got nan"),
        ({"softcap": 0.0}, ValueError, "softcap to be positive, from 1e-24 to 1e24, got 0.0"),
    ],
)
def test_bad_input_is_named(change, error, message):
    good = dict(zip(["query", "key", "value"], heads(3, 5), strict=True), ends=ends_of([(0, 5)]))
    with pytest.raises(error, match=re.escape(message)):
        tree_attention(**good | change)


def test_the_backward_op_checks_what_it_reads():
    inputs = (*heads(3, 5), ends_of([(0, 5)]), None, None, None, None, None)
    out, lse = torch.ops.opera_kernels.tree_attention(*inputs)
    with pytest.raises(ValueError, match="expected dout, out and lse"):
        torch.ops.opera_kernels.tree_attention_backward(out, out, lse[:1], *inputs)
