"""The serve suite, which measures running servers under requests that arrive at given rates."""
