from contextlib import ExitStack

import pytest

from support.sdk import Recorder


@pytest.fixture
def recorder():
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(Recorder(**options))


@pytest.fixture
def dev(recorder):
    return recorder(mode="DEV")


@pytest.fixture
def prod(recorder):
    return recorder(sample_rate=0)
