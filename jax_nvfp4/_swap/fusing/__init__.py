"""Finds the fused forms of `matmul` and `ragged_dot` in a program whose products are packed already."""
