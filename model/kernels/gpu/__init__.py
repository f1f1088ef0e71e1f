"""The Triton back end runs the kernels on NVIDIA GPUs.

Every long sum is cut into *pieces*, as in split-K, at bounds that depend only on the weight's shape or on absolute
positions. In a small batch each piece gets its own program, to fill the device. In a large batch one program computes
the pieces in turn. Either way they are added in the same order, so a row's bits do not depend on the batch.

tiles.toml holds the tile sizes for each kind of card.
"""
