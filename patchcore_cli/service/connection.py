"""The lifecycle of an HTTP connection: request deadlines, half-close, lingering close, shutdown."""

import asyncio
import os
from http import HTTPStatus
from typing import Any, cast

import h11
from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from patchcore_cli.service.error_responses import ErrorResponder

READ_TIMEOUT = 10  # Seconds that an incomplete request may fall behind MIN_BYTES_PER_SECOND.
MIN_BYTES_PER_SECOND = 10_000
REQUEST_TIMEOUT = 60  # Seconds from the first byte of a request to its last.
SHUTDOWN_READ_TIMEOUT = 5  # Seconds that an incomplete request gets after SIGTERM.
SHUTDOWN_WRITE_TIMEOUT = 1  # Seconds that a client then gets to read its response.
# select() on Windows takes 512 sockets. Elsewhere, half the file descriptors stay free.
MAX_CONNECTIONS = min(500, os.sysconf("SC_OPEN_MAX") // 2) if hasattr(os, "sysconf") else 500


class LingeringTransport:
    """A transport whose `close` sends FIN and leaves the socket open for reading.

    Closing a socket with unread input sends RST, so a client that is still sending its body would
    get a connection reset instead of the response (RFC 9112, section 9.6).
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self.is_lingering = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def is_closing(self) -> bool:
        return self.is_lingering or self._transport.is_closing()

    def close(self) -> None:
        self.is_lingering = True
        try:
            self._transport.write_eof()
        except OSError:  # The client has reset the connection.
            self._transport.abort()
        self._transport.resume_reading()


class HttpConnection(H11Protocol):
    """uvicorn's HTTP/1.1 protocol, in which every request that begins gets a JSON response."""

    def __init__(
        self,
        responder: ErrorResponder,
        config: Config,
        server_state: ServerState,
        app_state: dict[str, Any],
        _loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        super().__init__(config, server_state, app_state, _loop)
        self._responder = responder
        self._request_prefix = b""
        self._has_eof = False
        self._last_read_time = self.loop.time()
        self._request_deadline = 0.0
        self._read_timer: asyncio.TimerHandle | None = None
        self._shutdown_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        if len(self.connections) >= MAX_CONNECTIONS:
            self._evict_connection()
        self._socket_transport = transport
        super().connection_made(cast(asyncio.Transport, LingeringTransport(transport)))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_read_timer()
        if self._shutdown_timer:
            self._shutdown_timer.cancel()

    def data_received(self, data: bytes) -> None:
        self._last_read_time = self.loop.time()
        if not self.transport.is_closing() and self.conn.their_state is not h11.MUST_CLOSE:
            super().data_received(data)
        self._update_read_timer(len(data))

    def eof_received(self) -> bool:  # type: ignore[override]
        """Keep the connection open, since a client that half-closes still reads its response."""
        self._has_eof = True
        if not self._is_processing():
            self._reject_request(400, "the client closed the connection before the request ended")
            self._socket_transport.close()
        return True

    def handle_events(self) -> None:
        if self.conn.their_state is h11.IDLE:  # h11 discards a request head that is invalid.
            self._request_prefix = self.conn.trailing_data[0][:8]
        super().handle_events()

    def on_response_complete(self) -> None:
        if self._shutdown_timer:
            self.transport.close()
        super().on_response_complete()  # Starts the next request, if one is pipelined.
        self._update_read_timer(0)
        if self._has_eof:
            self.eof_received()

    def send_400_response(self, msg: str) -> None:
        cause = "the request is not valid HTTP/1.1; check its headers, and percent-encode its URL"
        self._reject_request(400, cause)

    def timeout_keep_alive_handler(self) -> None:
        """Keep an idle connection open: clients do not retry a POST on one that was closed."""

    def shutdown(self) -> None:
        self._shutdown_timer = self.loop.call_later(SHUTDOWN_READ_TIMEOUT, self._finish_shutdown)
        if self._has_pending_cycle():
            self.cycle.keep_alive = False
        elif not self._is_receiving():
            self._socket_transport.close()

    def _finish_shutdown(self) -> None:
        """Wait for the server's own work on a complete request, but not for the client."""
        if self._is_processing() and not self.flow.write_paused:
            callback = self._finish_shutdown
        else:
            self._reject_request(503, "the server is shutting down; send the frame again")
            callback = self._socket_transport.abort
        self._shutdown_timer = self.loop.call_later(SHUTDOWN_WRITE_TIMEOUT, callback)

    def _has_pending_cycle(self) -> bool:
        return bool(self.cycle) and not (self.cycle.response_complete or self.cycle.disconnected)

    def _is_processing(self) -> bool:
        """Return whether a request is complete and its response is not."""
        return self._has_pending_cycle() and not self.cycle.more_body

    def _is_receiving(self) -> bool:
        """Return whether a request has begun and is not complete."""
        if self.conn.their_state is h11.IDLE:
            return bool(self.conn.trailing_data[0])
        return self.conn.their_state in (h11.SEND_BODY, h11.ERROR)

    def _update_read_timer(self, byte_count: int) -> None:
        """Run the timer while waiting for the rest of a request, or for the client to close."""
        if not (self._is_receiving() or self.transport.is_closing()):
            self._cancel_read_timer()
            return
        now = self.loop.time()
        deadline = now + READ_TIMEOUT
        if self._read_timer:
            self._read_timer.cancel()
            deadline = min(deadline, self._read_timer.when() + byte_count / MIN_BYTES_PER_SECOND)
        else:
            self._request_deadline = now + REQUEST_TIMEOUT
        deadline = min(deadline, self._request_deadline)
        self._read_timer = self.loop.call_at(deadline, self._handle_read_timeout)

    def _cancel_read_timer(self) -> None:
        if self._read_timer:
            self._read_timer.cancel()
        self._read_timer = None

    def _handle_read_timeout(self) -> None:
        if self.transport.is_closing():
            self._socket_transport.close()
            return
        self._reject_request(
            408,
            f"the request timed out: it must arrive within {REQUEST_TIMEOUT} seconds, at "
            f"{MIN_BYTES_PER_SECOND:,} bytes per second, with no pause of {READ_TIMEOUT} seconds",
        )

    def _reject_request(self, status: int, cause: str) -> None:
        """Answer the incomplete request, if there is one without a response, and begin to close."""
        if self.transport.is_closing():
            return
        if self._is_receiving() and self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            scope = self._get_scope()
            body = self._responder.create_response(scope, status, cause).body
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        if self._has_pending_cycle():
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        self.transport.close()
        self._cancel_read_timer()
        self._update_read_timer(0)

    def _get_scope(self) -> dict[str, Any]:
        """Return the request's ASGI scope, which has only the method if its head was not parsed."""
        if self._has_pending_cycle():
            return dict(self.scope)
        method = self._request_prefix.partition(b" ")[0].decode("latin-1")
        return {"method": method, "path": "", "query_string": b"", "headers": [], "state": {}}

    def _evict_connection(self) -> None:
        """Close the least recently used connection, preferring one with no request in process."""
        oldest = min(
            cast(set[HttpConnection], self.connections),
            key=lambda connection: (connection._is_processing(), connection._last_read_time),
        )
        oldest._reject_request(503, f"{MAX_CONNECTIONS} connections are open; send the frame again")
        oldest._socket_transport.abort()
        self.connections.discard(oldest)
