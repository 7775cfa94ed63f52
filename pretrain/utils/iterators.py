"""Iterators that overlap the production of later items with the consumption of the current one."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def prefetch_items[T](items: Iterable[T], buffer_size: int) -> Iterator[T]:
    """Yield each item after `buffer_size` later items have been requested from `items`.

    This overlaps work if requesting an item starts it asynchronously, as with futures and JAX arrays.
    """
    pending: deque[T] = deque()
    for item in items:
        pending.append(item)
        if len(pending) > buffer_size:
            yield pending.popleft()
    yield from pending


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int, buffer_size: int
) -> Generator[R, None, None]:
    """Yield `function(item)` in order, computing up to `buffer_size` later results in a thread pool."""
    with ThreadPoolExecutor(thread_count) as pool:
        for future in prefetch_items((pool.submit(function, item) for item in items), buffer_size):
            yield future.result()
