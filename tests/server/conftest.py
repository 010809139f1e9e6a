import pytest
from click.testing import CliRunner

from straywatch.cli.main import main
from support.server import serving


@pytest.fixture
def api(tmp_path):
    """An embedded server with the default settings."""
    with serving(tmp_path / "data") as api:
        yield api


@pytest.fixture
def command():
    """Run `straywatch` with these arguments, and return what it printed."""

    def run(*arguments, exit_code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.output

    return run
