"""A minimal Inria-style trainer for trying and benchmarking the hooks. Requires the `train` extra."""
