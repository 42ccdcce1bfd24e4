"""Quantizes layers to fit the inputs that they really get. Nothing here imports Flax."""
