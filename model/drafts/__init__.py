"""The drafters: the kinds of model that the draft actor can run.

To add one, write a file with a subclass of `base.DraftModel`, and add that class to the list in `registry.py`.
"""
