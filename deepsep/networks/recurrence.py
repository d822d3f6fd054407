"""The Chebyshev recurrence, shared by the portable filter and the Numba kernel."""

from collections.abc import Callable
from typing import Any


def run_chebyshev_recurrence(
    compute_term: Callable[..., Any],
    accumulate_term: Callable[..., None],
    state: Any,
    x: Any,
    order: int,
) -> None:
    """Call ``accumulate_term(state, k, T_k(L) x)`` for ``k = 0, ..., order - 1``.

    The terms follow from ``T_0 = 1``, ``T_1 = L`` and ``T_k = 2 L T_(k-1) - T_(k-2)``.
    ``compute_term(state, k, a, current, b, previous)`` must return
    ``a * 2 L current - b * previous``.
    """
    previous = current = x
    for k in range(order):
        if k:
            a, b = (0.5, 0.0) if k == 1 else (1.0, 1.0)
            previous, current = current, compute_term(state, k, a, current, b, previous)
        accumulate_term(state, k, current)
