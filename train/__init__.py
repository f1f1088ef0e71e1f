"""The command `outrider train`, which fits an MLP speculator or a draft model to the answers that a target writes."""
