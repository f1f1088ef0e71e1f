"""The model families. Each has one file, which turns its config into a ModelSpec and names its tensors.

Nothing here imports torch or transformers.
"""
