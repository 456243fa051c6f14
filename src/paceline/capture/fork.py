"""Run the export in a fork of this process, where nothing that it does can touch the model."""

import contextlib
import dataclasses
import faulthandler
import gc
import os
import resource
import signal
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import torch

from paceline.capture.attributes import STRUCTURE
from paceline.capture.calls import Call
from paceline.common import hardware
from paceline.common.console import byte_size
from paceline.common.heartbeat import attempt_folder
from paceline.common.process import describe_exit, signal_me_when_parent_dies
from paceline.store.folder import Folder
from paceline.store.graphs import Graph, record_in

_MOST_WEIGHT_BYTES = 4 * 2**30
_MOST_SECONDS = 600


class Capture:
    """One capture, which starts at once. `prepare` runs in the fork, before the export."""

    def __init__(
        self,
        model: torch.nn.Module,
        calls: Sequence[Call],
        launch: int,
        attributes: Mapping[str, str],
        prepare: Callable[[], object] = bool,
    ) -> None:
        self._files = tempfile.TemporaryDirectory(prefix="paceline-", dir=attempt_folder())
        self.folder, self._pid = Folder.at(self._files.name), 0
        self._launch, self._attributes = launch, attributes
        # Half, so that training never runs short. Only Linux says how much there is.
        room = (hardware.available_bytes() or _MOST_WEIGHT_BYTES) // 2
        size = sum(p.numel() * p.element_size() for p in model.parameters())
        if size > (most := min(_MOST_WEIGHT_BYTES, room // 2)):
            self._fail(
                f"its weights take {byte_size(size)}, and there is room for {byte_size(most)}"
            )
            return
        copies = _copies_on_cpu(model)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
            self._pid = os.fork()
        if self._pid == 0:
            self._run(model, calls, copies, room, prepare)

    def wait(self) -> Graph:
        """Return the record, which lies in `folder` with the program."""
        ending = "was lost"
        with contextlib.suppress(ChildProcessError):  # the script may reap children itself
            if self._pid:
                ending = describe_exit(os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1]))
        self._pid = 0
        return record_in(self.folder).read() or self._fail(f"the process of the export {ending}")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            if pid := self._pid:
                os.kill(pid, signal.SIGKILL)

    def close(self) -> None:
        self._files.cleanup()

    def _fail(self, reason: str) -> Graph:
        return self._record(Graph(str(torch.__version__), failure=reason), {STRUCTURE})

    def _record(self, graph: Graph, read: set[str]) -> Graph:
        own = {name: digest for name, digest in self._attributes.items() if name in read}
        graph = dataclasses.replace(graph, launch=self._launch, attributes=own)
        record_in(self.folder).write(graph, durable=False)
        return graph

    def _run(
        self,
        model: torch.nn.Module,
        calls: Sequence[Call],
        copies: dict[int, torch.Tensor],
        room: int,
        prepare: Callable[[], object],
    ) -> NoReturn:
        try:
            _isolate(room)
            from paceline.capture.export import export

            prepare()
            self._record(*export(model, calls, copies, Path(self.folder.path)))
            os._exit(0)
        finally:
            os._exit(1)


def _copies_on_cpu(model: torch.nn.Module) -> dict[int, torch.Tensor]:
    """Copy every tensor but the weights, by id, since a fork cannot read a GPU."""
    values = [p for p in model.parameters() if not p.is_floating_point()] + [*model.buffers()]
    for value in (value for module in model.modules() for value in vars(module).values()):
        items = value if type(value) in (list, tuple) else [value]
        values += [item for item in items if type(item) is torch.Tensor]
    return {id(tensor): tensor.detach().to("cpu", copy=True) for tensor in values}


def _isolate(room: int) -> None:
    """Give up the parent's files, handlers and GPU, and limit the time and the memory."""
    gc.disable()  # or it would copy the parent's pages, and finalize the parent's garbage
    faulthandler.disable()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):  # a stop is for the parent, which then waits for us
            signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_MOST_SECONDS)
    signal_me_when_parent_dies(signal.SIGKILL)
    nothing = os.open(os.devnull, os.O_RDWR)
    for name in os.listdir("/dev/fd"):  # noqa: PTH208
        os.dup2(nothing, int(name))
    with contextlib.suppress(OSError, ValueError):  # these are Linux's
        Path("/proc/self/oom_score_adj").write_text("1000")
        used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + room, used + room))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    torch.set_num_threads(1)  # OpenMP's threads are gone
    torch.cuda.is_available = lambda: False
    torch.set_default_device("cpu")
