"""The parts that the decoder is built from. Each reads its own shard of the weights through a `Loader`."""
