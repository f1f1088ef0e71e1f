"""`outrider doctor --full` checks and times a GPU at real shapes, in stages that each run in their own process.

`run.py` lists the stages and runs them. Each stage is a function that takes a `Stage` and records its results there.
"""
