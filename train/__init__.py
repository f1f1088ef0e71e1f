"""`outrider train`: fits an MLP speculator to the answers that a target writes."""
