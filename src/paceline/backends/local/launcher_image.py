"""The image of a job that paceline composes: this Python, running the launcher."""

import os
import sys
from pathlib import Path

from paceline.backends.emulator.variables import Sources
from paceline.backends.host import sandbox
from paceline.backends.host.process import Command
from paceline.backends.host.sandbox import LOOPBACK_INTERFACE
from paceline.backends.local.config_host import bindings, make_mount_points, own_gpus
from paceline.backends.local.data_places import data_bindings
from paceline.common.determined import path_with_this_python, python_path_with_alias
from paceline.common.process import LIFELINE_VARIABLE
from paceline.job.plan import OUTPUT_VARIABLE, RUN_FOLDER_VARIABLE, SCRATCH_VARIABLE
from paceline.job.spec import Job
from paceline.kubeflow.model import Container
from paceline.kubeflow.pods import Pod
from paceline.store.runs import RunFolder, Store


class LauncherImage:
    def __init__(self, run: RunFolder, job: Job) -> None:
        self._run, self._plan, self._workdir = run, job.plan, job.plan.workdir
        self._included = [str(Path(path).parent) for path in job.source.includes]
        self._lifeline, _ = os.pipe()  # the write end closes when this process dies

    def command(self, pod: Pod, container: Container, uid: str, scratch: Path) -> Command:
        declared = Sources().variables(pod, container, uid, lambda _, text: text)
        inherited = {"GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE, **os.environ, **declared}
        paths = filter(None, inherited.get("PYTHONPATH", "").split(os.pathsep))
        absolute = os.pathsep.join(
            str(Path(self._workdir, path)) for path in (*paths, *self._included)
        )
        variables = {
            **inherited,
            "PATH": path_with_this_python(inherited),
            "PYTHONPATH": python_path_with_alias({"PYTHONPATH": absolute}),
            **own_gpus(self._plan, pod.index),
            RUN_FOLDER_VARIABLE: str(self._run.folder),
            OUTPUT_VARIABLE: self._run.output.path,
            SCRATCH_VARIABLE: str(scratch),
            LIFELINE_VARIABLE: str(self._lifeline),
        }
        python = sys.executable
        if self._plan.has_hook:  # which may well run `pip install`
            variables |= sandbox.make_environment(scratch / "env")
            variables["PATH"] = os.pathsep.join([str(scratch / "env/bin"), variables["PATH"]])
            python = str(scratch / "env/bin/python")
        words = [python, *container.command[1:]]
        store = Store.holding(self._run)
        if bound := [
            *bindings(self._plan, store.folder.path)[0],
            *data_bindings(self._plan, store),
        ]:
            make_mount_points(bound, self._workdir)
            words = [*sandbox.wrapper(bound, pod.name, (), str(scratch), scratch), *words]
        # In the scratch folder, no file of the user's shadows a module of the launcher's.
        return Command(words, variables, scratch, [self._lifeline], is_wrapped=bool(bound))
