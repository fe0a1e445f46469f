"""The CPU back end, in Numba. It requires the `cpu` extra."""
