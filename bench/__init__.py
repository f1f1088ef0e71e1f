"""Measures engines against each other in interleaved rounds."""
