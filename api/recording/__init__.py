"""Records a sample of a server's answers, and reads it back so that a draft can be trained on it."""

from .file_format import Answer
from .reader import read_answers

__all__ = ["Answer", "read_answers"]
