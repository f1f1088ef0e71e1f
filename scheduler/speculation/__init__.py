"""The sources of guesses, and the one policy that chooses between them."""
