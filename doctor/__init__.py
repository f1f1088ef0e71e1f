"""`outrider doctor` checks and times a machine's devices and kernels. It needs neither Ray nor a download."""
