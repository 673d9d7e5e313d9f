"""Concurrent storage requests."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

IO_THREAD_COUNT = 16


def map_in_threads[T, R](function: Callable[[T], R], values: Iterable[T]) -> list[R]:
    """Apply an I/O-bound function to every value in a thread pool.

    Args:
        function: The function to apply. The first exception, in input order, is re-raised.
        values: Its arguments.

    Returns:
        The results, in the order of `values`.
    """
    with ThreadPoolExecutor(IO_THREAD_COUNT) as executor:
        return list(executor.map(function, values))
