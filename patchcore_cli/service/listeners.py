"""Open the server's listening sockets."""

import errno
import socket

from patchcore_cli.errors import PatchcoreError, first_line

# `localhost` resolves to ::1 first on Windows, where a refused connection takes 2 s to fail.
# So a server that these hosts make reachable at 127.0.0.1 listens on ::1 too.
IPV4_LOCAL_HOSTS = ("127.0.0.1", "localhost", "0.0.0.0", "")
MAX_BIND_ATTEMPTS = 10


def open_listeners(host: str, port: int) -> list[socket.socket]:
    """Return sockets that share one port. The first is bound to `host`."""
    # The port that the system picks for IPv4 can be in use for IPv6.
    for _ in range(MAX_BIND_ATTEMPTS if port == 0 else 1):
        try:
            listener = _open_listener(host, port)
        except OSError as error:
            raise _create_bind_error(host, port, error) from error
        if host.lower() not in IPV4_LOCAL_HOSTS:
            return [listener]
        try:
            return [listener, _open_listener("::1", listener.getsockname()[1])]
        except OSError as error:
            if error.errno != errno.EADDRINUSE:  # This machine has no IPv6 loopback.
                return [listener]
            listener.close()  # Clients of `localhost` would reach the other program.
            bind_error = _create_bind_error("::1", port, error)
    raise bind_error


def format_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family)
    # Connections inherit both. Without TCP_NODELAY, a response body waits for the ACK of its
    # headers. SO_KEEPALIVE closes an idle connection whose client has lost power.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return listener


def _create_bind_error(host: str, port: int, error: OSError) -> PatchcoreError:
    return PatchcoreError(
        f"cannot listen on {host} port {port}: {first_line(error)}; choose another --host or --port"
    )
