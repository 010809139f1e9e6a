"""The wall clock, in the unit that records use. Stages never read it: their hosts pass time in."""

import time


def wall_ms() -> int:
    return time.time_ns() // 1_000_000
