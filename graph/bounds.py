"""Keeps tables within their bounds."""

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
