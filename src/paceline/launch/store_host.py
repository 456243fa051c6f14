"""Host the TCPStore at which the ranks meet, as torchrun's agent does.

It has threads, so it lives in a child: the launcher must stay fit to fork.
"""

import datetime
import functools
import signal
import socket

import torch.distributed as dist

from paceline.store.attempts import Start

_PATIENCE = datetime.timedelta(hours=24)  # the launcher notices a node that never comes


def host_store(start: Start, listener: socket.socket) -> None:
    """Runs until it is killed."""
    serve = functools.partial(
        dist.TCPStore,  # type: ignore[attr-defined]
        start.address,
        start.port,
        is_master=True,
        timeout=_PATIENCE,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    try:
        _store = serve()
    except NotImplementedError:  # in older torch, only the other backend takes a socket
        _store = serve(use_libuv=False)
    while True:
        signal.pause()
