import asyncio

import pytest

from support.sdk import Recorder


class App(Recorder):
    """An SDK whose calls a test makes once, for both their sync and their async form."""

    def __init__(self, is_async, **options):
        super().__init__(**options)
        self.is_async = is_async

    def call(self, owner, method, *arguments, **options):
        if not self.is_async:
            return getattr(owner, method)(*arguments, **options)
        return asyncio.run(getattr(owner, f"a{method}")(*arguments, **options))

    def wrap(self, function):
        async def later(*arguments):
            await asyncio.sleep(0)
            return function(*arguments)

        return later if self.is_async and function else function

    def since(self, start=0):
        """The records from `start` on, without the session's own."""
        kept = [r for r in self.records() if not r.get("type", "").startswith(("session.", "chain.", "trace."))]
        return kept[start:]

    def types(self, start=0):
        return [record.get("type") or record["actionType"] for record in self.since(start)]


@pytest.fixture(params=["sync", "async"])
def app(request):
    with App(request.param == "async", sample_rate=1) as found:
        yield found
