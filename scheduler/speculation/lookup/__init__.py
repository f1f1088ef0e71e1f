"""The sources that guess by searching a text, and so need no model."""
