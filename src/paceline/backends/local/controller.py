"""The controller of a local run, whose nodes are launcher processes on this machine."""

import os
import shutil
import tempfile
from pathlib import Path

from paceline.backends import strays
from paceline.backends.host import sandbox
from paceline.backends.host.launchers import LauncherController, Node, launcher_in
from paceline.backends.host.process import Command
from paceline.backends.local.backend import config_bindings, data_bindings
from paceline.common.hardware import gpu_devices
from paceline.common.process import LIFELINE_VARIABLE
from paceline.job import plan as names
from paceline.job.plan import Plan
from paceline.job.spec import Submission
from paceline.store.logs import LogWriter
from paceline.store.runs import RunFolder, Store


class LocalController(LauncherController):
    def __init__(self, run: RunFolder, submission: Submission) -> None:
        super().__init__(run, submission)
        self._lifeline, _ = os.pipe()  # the write end closes when this process dies

    def start_node(self, name: str, index: int) -> Node:
        scratch = Path(tempfile.mkdtemp(prefix=strays.scratch_prefix(self.run)))
        try:
            command = self._command(name, index, scratch)
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        process = self.process_for(command, LogWriter(self.run.logs, name))
        return Node(name, process, lambda: shutil.rmtree(scratch, ignore_errors=True))

    def _command(self, name: str, index: int, scratch: Path) -> Command:
        plan, store = self.job.plan, Store.holding(self.run)
        variables = {
            "GLOO_SOCKET_IFNAME": sandbox.LOOPBACK_INTERFACE,
            **self.variables_for(name, index),
            **_own_gpus(plan, index),
            names.POD_ADDRESS_VARIABLE: sandbox.LOOPBACK,
            LIFELINE_VARIABLE: str(self._lifeline),
        }
        argv, variables = launcher_in(scratch, plan, variables)
        bound = [*config_bindings(self.submission, store)[0], *data_bindings(plan, store)]
        if bound:
            _make_mount_points(bound, plan.workdir)
            argv = [*sandbox.wrapper(bound, name, (), str(scratch), scratch), *argv]
        return Command(argv, variables, scratch, [self._lifeline], is_wrapped=bool(bound))


def _own_gpus(plan: Plan, index: int) -> dict[str, str]:
    """Nodes on one machine would otherwise all take its first GPUs."""
    devices, first = gpu_devices(), index * plan.nproc
    if not 1 < plan.pod_count <= len(devices) // plan.nproc:
        return {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(devices[first : first + plan.nproc])}


def _make_mount_points(bindings: list[sandbox.Binding], workdir: str) -> None:
    """Bubblewrap would otherwise cover the user's folder with one whose new files are lost."""
    for binding in bindings:
        if (point := Path(binding.pod_path)).is_relative_to(workdir) and not point.exists():
            point.parent.mkdir(parents=True, exist_ok=True)
            point.mkdir(exist_ok=True) if binding.host_path.is_dir() else point.touch()


if __name__ == "__main__":
    LocalController.main()
