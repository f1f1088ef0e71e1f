"""Checks a machine's devices and kernels, with no Ray and no download."""
