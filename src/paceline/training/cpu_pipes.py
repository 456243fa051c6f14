"""Ranks on one host reach each other through pipes and shared memory, far sooner than by TCP."""

import datetime
import mmap
import os
import select
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paceline.common.heartbeat import PEER_HAS_GONE
from paceline.common.shared_files import Address, address_of, memory_file, open_address
from paceline.errors import InvalidCall

_MOST_RANKS = 16  # each has a pipe to every other
_SECONDS_AWAKE = 0.001  # waking from sleep takes longer than most waits do

_open_pipes: "weakref.WeakSet[Pipes]" = weakref.WeakSet()


class Pipes:
    """One rank's pipes to all others. They close when a rank dies, so that is noticed at once."""

    def __init__(self, rank: int, size: int, timeout: datetime.timedelta) -> None:
        self.rank, self.size, self._timeout = rank, size, timeout
        self.memory: mmap.mmap | None = None
        self._from: dict[int, int] = {}
        self._to: dict[int, int] = {}
        self.close = weakref.finalize(self, _close_all, self._from, self._to)
        self.close.atexit = False  # an exit handler of the script's may still be a collective
        _open_pipes.add(self)

    @classmethod
    def connect(
        cls,
        allgather: Callable[[Any], list[Any]],
        rank: int,
        timeout: datetime.timedelta,
        shared_bytes: int = 0,
    ) -> "Pipes | None":
        """A collective: connect all ranks, or return None on all if any cannot be reached."""
        hosts = allgather(_host())
        if None in hosts or len(set(hosts)) > 1 or len(hosts) > _MOST_RANKS:
            return None
        me, lent = cls(rank, len(hosts), timeout), dict[int, int]()
        try:
            offers = allgather(_or_none(me._offer, lent, shared_bytes))
            is_joined = None not in offers and _or_none(me._accept, offers, shared_bytes)
            if all(allgather(is_joined)):
                return me
        finally:
            _close_all(lent)
        me.close()
        return None

    def exchange(self, message: bytes) -> list[bytes]:
        """Return every rank's short message, in rank order. They must be of one length."""
        framed = bytes([len(message)]) + message
        try:
            for pipe in self._to.values():
                os.write(pipe, framed)
        except BrokenPipeError:
            raise RuntimeError(PEER_HAS_GONE) from None
        messages = [message] * self.size
        for peer, pipe in self._from.items():
            answer = self._read(pipe, len(framed))
            if answer[0] != len(message):
                raise out_of_step(self.rank, peer)
            messages[peer] = answer[1:]
        return messages

    def _read(self, pipe: int, length: int) -> bytes:
        sleep_at = time.monotonic() + _SECONDS_AWAKE
        while True:
            try:
                if answer := os.read(pipe, length):
                    return answer
            except BlockingIOError:
                self._wait_a_little(pipe, sleep_at)
            else:
                raise RuntimeError(PEER_HAS_GONE)

    def _wait_a_little(self, pipe: int, sleep_at: float) -> None:
        if time.monotonic() < sleep_at:
            os.sched_yield()  # with more ranks than cores, the awaited one may need this core
            return
        waiting = select.poll()
        waiting.register(pipe, select.POLLIN)
        if not waiting.poll(self._timeout.total_seconds() * 1000):
            raise TimeoutError(f"rank {self.rank} has waited {self._timeout} for another.")

    def _offer(self, lent: dict[int, int], shared_bytes: int) -> dict[int, Address]:
        """Return where each peer can write to this rank.

        Rank 0 also offers the memory, as key 0.
        """
        for peer in set(range(self.size)) - {self.rank}:
            self._from[peer], lent[peer] = os.pipe()
            os.set_blocking(self._from[peer], False)
        if shared_bytes and self.rank == 0:
            lent[0] = memory_file("paceline")
            os.posix_fallocate(lent[0], 0, shared_bytes)  # or a lack of it would be a SIGBUS later
        return {key: address_of(fd) for key, fd in lent.items()}

    def _accept(self, offers: list[dict[int, Address]], shared_bytes: int) -> bool:
        for peer in self._from:
            self._to[peer] = open_address(offers[peer][self.rank], os.O_WRONLY)
        if shared_bytes:
            with os.fdopen(open_address(offers[0][0], os.O_RDWR)) as file:
                self.memory = mmap.mmap(file.fileno(), shared_bytes)
        return True


def out_of_step(rank: int, peer: int) -> InvalidCall:
    return InvalidCall(
        f"ranks {rank} and {peer} are out of step: each waits for the other in another place. "
        "Every rank must run the same backward passes and collective calls, in the same order."
    )


def _host() -> tuple[str, int] | None:
    """Identify the host and its PID namespace."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot, Path("/proc/self/ns/pid").stat().st_ino
    except OSError:
        return None


def _or_none(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except (OSError, AttributeError):  # only Linux has memfd_create
        return None


def _close_all(*groups: dict[int, int]) -> None:
    for group in groups:
        while group:
            os.close(group.popitem()[1])


def _close_in_child() -> None:
    """Close the pipes in a forked worker, which must not keep those of a dead rank open."""
    for each in list(_open_pipes):
        each.close()


os.register_at_fork(after_in_child=_close_in_child)
