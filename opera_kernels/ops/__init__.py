"""The ops in torch.ops.opera_kernels: checks, fakes, autograd and the choice of backend."""
