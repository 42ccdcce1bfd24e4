"""What the NNX and Linen layers share. Nothing here imports Flax."""
