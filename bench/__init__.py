"""Benchmarks: every public op, function, reward and command beside its peers. See docs/performance.md."""
