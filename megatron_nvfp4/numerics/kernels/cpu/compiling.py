"""How Numba compiles every loop here."""

from collections.abc import Callable

import numba

inline = numba.njit(error_model="numpy")


def compiled(function: Callable[..., None]) -> Callable[..., None]:
    try:
        return numba.njit(nogil=True, error_model="numpy", cache=True)(function)
    except RuntimeError:  # No folder is writable: compile in every process.
        return numba.njit(nogil=True, error_model="numpy")(function)
