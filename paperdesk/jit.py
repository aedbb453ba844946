"""Compiling numerical loops with numba."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def create_jit_decorator(**options: Any) -> Callable[[F], F]:
    """Return a decorator that applies `numba.njit(**options)` and caches the compiled code on disk."""

    def compile_function(function: F) -> F:
        kernel = numba.njit(**options)(function)
        # Without a writable cache directory, each process compiles the function again.
        with suppress(RuntimeError):
            kernel.enable_caching()
        return cast(F, kernel)

    return compile_function
