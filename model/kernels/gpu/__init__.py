"""The Triton back end.

Every sum is cut into pieces by the weights' shapes or by absolute positions. In a small step each piece gets a program
of its own, to fill the device; in a large one, a program takes them in turn. Either way the pieces are added in the
same order, so a row's bits do not depend on the batch. tiles.toml holds the tiles for each kind of card.
"""
