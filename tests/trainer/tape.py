"""A stand-in for a CUDA graph: it repeats a function's operations on the same memory, without running its Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# A capture refuses these: they bring a value to the host, or send one from it.
_TRANSFERS = {"item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero", "lift_fresh"}


class Tape(TorchDispatchMode):
    def __init__(self, step):
        super().__init__()
        self.calls, self.is_fresh = [], True
        with self:
            step()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket.__name__ not in _TRANSFERS, op
        result = op(*args, **kwargs or {})
        self.calls.append((op, args, kwargs or {}, result))
        return result

    def __call__(self):
        # Unlike a capture, recording has done the work once already.
        for op, args, kwargs, result in [] if self.is_fresh else self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        self.is_fresh = False
