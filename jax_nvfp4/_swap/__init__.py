"""Swaps the weights of any JAX function for packed ones, and calibrates them. Nothing here imports Flax."""
