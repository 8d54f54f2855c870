"""Prefetching in background threads."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def prefetch_items[Item, Result](
    load: Callable[[Item], Result], items: Iterable[Item], thread_count: int, depth: int
) -> Iterator[Result]:
    """Yield `load(item)` in order, while threads compute up to `depth` further results."""
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(load, items, buffersize=depth)
