"""The opera-kernels command. It stands outside opera_kernels so that help and input checks need not import torch."""
