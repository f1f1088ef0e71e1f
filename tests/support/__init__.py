"""Tiny models, their references, and an engine that runs in the test's own process."""
