import pytest
from playwright.sync_api import expect

from support.browser import chromium, find_chromium, watch
from support.server import serving

expect.set_options(timeout=60_000)


@pytest.fixture
def page(missing):
    """A test fails if its page logs an error or throws, unless it takes that out of `page.complaints`.

    Ask for it last: Playwright keeps an event loop running, under which `asyncio.run` refuses to start.
    """
    if not find_chromium():
        missing("needs chromium on PATH")
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(60_000)
        page.complaints = watch(page)
        yield page
        assert page.complaints == []


@pytest.fixture
def api(tmp_path):
    with serving(tmp_path / "data", keep_values=True) as served:
        yield served
