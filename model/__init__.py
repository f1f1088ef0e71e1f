"""The decoder, its loading and sampling, and the runners that the workers host."""
