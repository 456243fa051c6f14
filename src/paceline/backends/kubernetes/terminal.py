"""Join this process's standard streams to a command in a pod."""

import contextlib
import json
import os
import shutil
import signal
import termios
import threading
import tty
from collections.abc import Iterator, Sequence

from paceline.backends.kubernetes import objects
from paceline.backends.kubernetes.api import Cluster, Json
from paceline.backends.kubernetes.channel import RESIZE, STDIN, Channel
from paceline.errors import ClusterError
from paceline.job.kubeflow import main_container

_ANY_SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]


def run_in_pod(cluster: Cluster, pod: Json, preamble: str, command: Sequence[str]) -> int:
    """`preamble` is shell text that runs first. `command` stays words."""
    is_terminal, name = os.isatty(0) and os.isatty(1), objects.name_of(pod)
    words = ["sh", "-c", f'{preamble}; exec "$@"', "sh", *(command or _ANY_SHELL)]
    channel = Channel(cluster, name, main_container(pod), words, tty=is_terminal)
    with contextlib.closing(channel), _raw(channel) if is_terminal else contextlib.nullcontext():
        threading.Thread(target=_pass_input, args=(channel,), name="input", daemon=True).start()
        while frame := channel.receive():
            with os.fdopen(frame[0], "wb", closefd=False) as stream:
                stream.write(frame[1])
    if channel.failure:
        raise ClusterError(f"no shell could be started in {name}: {channel.failure}")
    return channel.exit_code or 0


def _pass_input(channel: Channel) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, 2**16):
            channel.send(STDIN, data)
        channel.end_input()


@contextlib.contextmanager
def _raw(channel: Channel) -> Iterator[None]:
    def resize(*_: object) -> None:
        width, height = shutil.get_terminal_size()
        with contextlib.suppress(ConnectionError):
            channel.send(RESIZE, json.dumps({"Width": width, "Height": height}).encode())

    resize()
    # In a thread, since a signal may come while this one is sending.
    handler = signal.signal(signal.SIGWINCH, lambda *_: threading.Thread(target=resize).start())
    mode = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, mode)
        signal.signal(signal.SIGWINCH, handler)
