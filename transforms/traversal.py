"""Walking any graph: of nodes, functions, objects or layers, or of plain data."""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def reachable(
    starts: Iterable[T],
    neighbours: Callable[[T], Iterable[T]],
    key: Callable[[T], Hashable] = lambda item: item,
) -> Iterator[T]:
    """Yields `starts` and all that they lead to, each once, nearest first.

    `neighbours` is called once for each item, after that item is yielded. `key` tells items apart:
    pass `id` for those that cannot be hashed.
    """
    seen: dict[Hashable, T] = {}  # It holds the items, so that no id is used again.
    pending = collections.deque(starts)
    while pending:
        item = pending.popleft()
        if (identity := key(item)) not in seen:
            seen[identity] = item
            yield item
            pending.extend(neighbours(item))


def tied_groups(pairs: Iterable[tuple[T, T]]) -> Iterator[list[T]]:
    """The items, in the groups that these pairs join."""
    ties = collections.defaultdict(list)
    for one, other in pairs:
        ties[one].append(other)
        ties[other].append(one)
    done: set[T] = set()
    for item in ties:
        if item not in done:
            done.update(group := list(reachable([item], ties.__getitem__)))
            yield group


def map_leaves(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts and lists, with one kind of value changed. Tuples become lists."""
    if isinstance(value, dict):
        return {key: map_leaves(item, kind, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_leaves(item, kind, change) for item in value]
    return change(value) if isinstance(value, kind) else value
