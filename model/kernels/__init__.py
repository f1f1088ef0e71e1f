"""The arithmetic of a step. `reference.Kernels` is the interface; faster back ends override its methods."""
