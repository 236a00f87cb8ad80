"""The server's socket, which is opened before any model loads so that a mistake shows at once."""

import socket
from ipaddress import ip_address

import uvicorn
from fastapi import FastAPI

from ..errors import PrismeError

# Load balancers keep an idle connection for 60 s, and give 502 if the server closes it first.
KEEP_ALIVE_SECONDS = 75


def listener_on(host: str, port: int, may_be_public: bool) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except socket.gaierror as error:
        raise PrismeError(f"--host {host!r} is not an address: {error.strerror}") from None
    if not (may_be_public or ip_address(address[0]).is_loopback):
        raise PrismeError(
            f"other machines could reach {host}; "
            "set --api-key or PRISME_API_KEY, or pass --no-api-key to answer anyone"
        )
    listener = socket.create_server(address, family=family)
    # Connections inherit this. Without it, a short reply waits 40 ms for more to send.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def run(app: FastAPI, listener: socket.socket, shutdown_seconds: int) -> None:
    """Until SIGINT or SIGTERM. The requests in flight then have so long to finish."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=shutdown_seconds,
    )
    uvicorn.Server(config).run([listener])
