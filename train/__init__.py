"""The command `outrider train`, which fits an MLP speculator to the answers that a target writes."""
