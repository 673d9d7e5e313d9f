"""An ordered parallel map with bounded memory use."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future


def map_with_prefetch[T, R](
    executor: Executor, function: Callable[[T], R], values: Iterable[T], prefetch_count: int
) -> Iterator[R]:
    """Like `executor.map`, but consume `values` lazily.

    Args:
        executor: Runs the calls.
        function: Called once for each value.
        values: The inputs. May be unbounded.
        prefetch_count: The number of calls that are submitted beyond the one being yielded.

    Yields:
        The results, in the order of `values`.
    """
    pending: deque[Future[R]] = deque()
    for value in values:
        pending.append(executor.submit(function, value))
        if len(pending) > prefetch_count:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
