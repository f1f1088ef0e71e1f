"""The Triton back end.

Every tile has one shape, and every sum is cut into pieces by the weights' shapes or by absolute positions. For a few
rows each piece gets a program of its own, to fill the device; for many, one program takes them in turn. Either way the
pieces are added in the same order, so a row's bits do not depend on the batch.
"""
