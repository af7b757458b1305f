"""Launchers of the C++ and CUDA kernels in csrc/."""
