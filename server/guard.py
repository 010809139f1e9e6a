"""Who may do what: API keys, and the checks that keep other sites' pages out of a server that needs none."""

from ipaddress import ip_address
from typing import Annotated, Any
from urllib.parse import urlsplit

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers

from straywatch.server.keys import Key, Keys, Right

COOKIE = "straywatch_key"

_bearer = HTTPBearer(auto_error=False, description="A key from `straywatch api-keys create`, if the server has any.")


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    def __init__(self, keys: Keys, host: str) -> None:
        self.keys = keys
        self._is_exposed = not is_loopback(host)

    @property
    def needs_key(self) -> bool:
        return self._is_exposed or self.keys.in_use

    def objection(self, method: str, headers: Headers) -> str | None:
        """Why this request, whatever its path, may be the work of another site's page."""
        host = headers.get("host", "")
        if not self.needs_key and not is_loopback(_hostname(host)):
            # A page can point its own name at 127.0.0.1, and is then the same origin in all but this header.
            return "without API keys the server answers only to localhost; run `straywatch api-keys create`"
        if site := headers.get("sec-fetch-site"):
            follows_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
            is_foreign = site not in ("same-origin", "none") and not follows_link
        else:
            is_foreign = headers.get("origin", host).rpartition("://")[2] != host
        return "requests from other sites' pages are refused" if is_foreign else None

    def check(self, secret: str | None, right: Right) -> Key | None:
        """The key, or None if this server needs none. Raises 401 or 403."""
        if not self.needs_key:
            return None
        if (key := self.keys.find(secret or "")) is None:
            message = "this API key is not known" if secret else "send an API key, as `Authorization: Bearer <key>`"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        if not key.allows(right):
            raise HTTPException(403, f"this API key lacks the {right} right")
        return key


def requires(right: Right) -> Any:
    """A dependency for a route or a router."""

    async def check(request: Request, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]) -> None:
        request.state.secret = secret = bearer.credentials if bearer else request.cookies.get(COOKIE)
        request.app.state.hub.guard.check(secret, right)

    return Depends(check)


def _hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
