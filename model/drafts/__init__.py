"""The kinds of model that the draft actor can run."""
