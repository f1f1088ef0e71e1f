"""The weight formats. Each has one file, which says how its matrices are stored and how the kernels receive them."""
