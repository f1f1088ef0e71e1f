"""Thin Ray actors around the step loop and the runners."""
