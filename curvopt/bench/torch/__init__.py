"""The PyTorch benchmarks. They need the `torch-bench` extra."""
