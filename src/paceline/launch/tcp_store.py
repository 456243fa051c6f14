"""torch's TCPStore, at which the ranks meet, and the launchers too."""

import datetime
import functools
import socket
from typing import Any

BACKLOG = 4096
"""For a socket that listens early, so that nobody who comes before its host is refused."""
_TIMEOUT = datetime.timedelta(hours=24)  # leases tell of a node that never comes


def open_tcp_store(address: str, port: int, listener: socket.socket | None = None) -> Any:
    """Connect to a TCPStore or, with a listener, host it. That starts threads."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    connect = functools.partial(TCPStore, address, port, timeout=_TIMEOUT, wait_for_workers=False)
    if listener is None:
        return connect()
    host = functools.partial(connect, is_master=True, master_listen_fd=listener.detach())
    try:
        return host()
    except NotImplementedError:  # in older torch, only the other backend takes a socket
        return host(use_libuv=False)
