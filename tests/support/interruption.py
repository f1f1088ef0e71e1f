"""Stops a command part of the way through, as a kill would."""

from outrider import EngineError


def interrupted(function, after):
    """Returns a wrapper that fails once the function has been called `after` times."""
    calls = []

    def call(*arguments):
        calls.append(arguments)
        if len(calls) > after:
            raise EngineError("interrupted")
        return function(*arguments)

    return call
