"""Each op in memory-bounded PyTorch, for machines where no kernel of ours runs."""
