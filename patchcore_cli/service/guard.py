"""Who may talk to the server: no other web site, and beyond this machine only with the token."""

import base64
import binascii
import ipaddress
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from patchcore_cli.service.error_responses import ErrorResponder

POLICY = "default-src 'self' 'unsafe-inline' data:; frame-ancestors 'none'; form-action 'none'"


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, token: str | None, responder: ErrorResponder) -> None:
        self._app, self._token = app, token
        self._responder = responder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["Content-Security-Policy"] = POLICY
                headers["X-Content-Type-Options"] = "nosniff"
                headers["Cross-Origin-Resource-Policy"] = "same-origin"
            await send(message)

        app = self._app
        try:
            self._check_access(scope["method"], Headers(scope=scope))
        except HTTPException as error:
            app = self._responder.create_response(
                scope, error.status_code, error.detail, error.headers
            )
        # Serve a path with a trailing slash directly: a redirect would have no verdict.
        scope["path"] = scope["path"].rstrip("/") or "/"
        await app(scope, receive, send_with_policy)

    def _check_access(self, method: str, headers: Headers) -> None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        is_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
        is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_link
        if is_foreign or origin not in (None, f"http://{host}", f"https://{host}"):
            raise HTTPException(403, "another web site may not use this server")
        if self._token is None:
            # A site can point its own name at this machine, and so pass for the same origin.
            name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
            if not is_loopback(name):
                raise HTTPException(403, "call this server localhost, or start it with a token")
        elif not secrets.compare_digest(_token_in(headers), self._token.encode()):
            cause = "send the token as Authorization: Bearer TOKEN, or as a password"
            raise HTTPException(401, cause, {"WWW-Authenticate": 'Basic realm="patchcore"'})


def _token_in(headers: Headers) -> bytes:
    """A browser asks its user for a name and a password, and the token is the password."""
    scheme, _, value = headers.get("authorization", "").encode("latin-1").partition(b" ")
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == b"basic" else value
    except binascii.Error:
        return b""
