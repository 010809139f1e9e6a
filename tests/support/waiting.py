import time


def eventually(check, timeout=60, every=0.05):
    """Return the first true result of `check`, or fail."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, f"not true after {timeout} s"
        time.sleep(every)
    return result
