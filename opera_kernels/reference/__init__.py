"""The plain PyTorch definition of each op. Every backend answers to it."""
