"""Adjusts Triton's interpreter, through its private names."""

from dataclasses import replace

import numpy as np
from triton.runtime import interpreter


def _dot(builder, a, b, addend, *precision):
    """Multiplies in float64, so that a row's place in the tile cannot change its rounding, as on tensor cores.

    It uses einsum because the threads of numpy's BLAS spin, which makes small products slow on a busy machine.
    """
    product = np.einsum("ik,kj->ij", a.data.astype(np.float64, order="C"), b.data.astype(np.float64, order="C"))
    return interpreter.TensorHandle(product.astype(addend.data.dtype) + addend.data, addend.dtype.scalar)


def adjust(monkeypatch):
    """Makes the interpreter's matmul batch-invariant, as tensor cores are, and makes the interpreter faster."""
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", _dot)

    # The rest halves the interpreter's time. By default it computes overflow checks that it never reads, and it
    # prepares a module again for each call of an inner function.
    builder = interpreter.interpreter_builder
    function = interpreter.InterpretedFunction
    prepared = set()
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    run = function.run
    call = function.__call__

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
