import pytest

from support.server import serving


@pytest.fixture
def api(tmp_path):
    """An embedded server with the default settings."""
    with serving(tmp_path / "data") as api:
        yield api
