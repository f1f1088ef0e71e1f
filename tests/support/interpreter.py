"""Adjusts Triton's interpreter, through its private names."""

from dataclasses import replace

import numpy as np
from triton.runtime import interpreter


def _dot(builder, a, b, addend, *precision):
    """numpy's BLAS rounds a row by its place in the tile, unlike tensor cores. In float64 that no longer shows."""
    product = a.data.astype(np.float64) @ b.data.astype(np.float64)
    return interpreter.TensorHandle(product.astype(addend.data.dtype) + addend.data, addend.dtype.scalar)


def adjust(monkeypatch):
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", _dot)

    # The rest halves its time. It works out overflow checks that it never reads, and sets up each inner call anew.
    builder, function, prepared = interpreter.interpreter_builder, interpreter.InterpretedFunction, set()
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    run, call = function.run, function.__call__

    def launch(kernel, *arguments, **options):
        prepared.clear()
        prepared.add(kernel.fn.__module__)
        return run(kernel, *arguments, **options)

    def call_inner(inner, *arguments, **options):
        if inner.fn.__module__ in prepared:
            return inner.rewrite()(*arguments, **options)
        prepared.add(inner.fn.__module__)
        return call(inner, *arguments, **options)

    monkeypatch.setattr(function, "run", launch)
    monkeypatch.setattr(function, "__call__", call_inner)
