"""The method `draft_model` of `outrider train`, which distils a target's answers into a small language model."""
