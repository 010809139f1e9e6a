"""Text for people to read. Senders' text stays harmless on a terminal."""

import re

_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out what could move the cursor, start a line or reorder the text."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def plural(count: int, noun: str) -> str:
    """Such as `1 alert` and `1,200 alerts`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
