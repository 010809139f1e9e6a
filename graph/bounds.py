"""Keeps tables within their bounds."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

_Value = TypeVar("_Value")


def prune(table: dict[str, _Value], limit: int, weight: Callable[[_Value], float]) -> int:
    """If the table is over its limit, drop the lightest quarter, oldest first among equals. Returns how many went."""
    if len(table) <= limit:
        return 0
    doomed = sorted(table, key=lambda key: weight(table[key]))[: len(table) - limit * 3 // 4]
    for key in doomed:
        del table[key]
    return len(doomed)


class Seen:
    """The latest ids, for passing over repeats."""

    def __init__(self, limit: int) -> None:
        self._ids: OrderedDict[str, None] = OrderedDict()
        self._limit = limit

    def add(self, key: str) -> bool:
        """Whether it is new."""
        if key in self._ids:
            return False
        self._ids[key] = None
        if len(self._ids) > self._limit:
            self._ids.popitem(last=False)
        return True
