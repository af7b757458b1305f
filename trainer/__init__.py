"""Cold start, reinforcement learning and evaluation, on the public interface of `opera_kernels`."""
