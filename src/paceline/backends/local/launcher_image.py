"""The image of a job that paceline composes: this Python, running the launcher."""

import os
import sys
from pathlib import Path

from paceline.alias import path_with_this_python, python_path_with_alias
from paceline.backends.local.container import Command
from paceline.backends.local.variables import Sources
from paceline.job.pods import Pod
from paceline.job.resource import Container
from paceline.lifeline import LIFELINE_VARIABLE
from paceline.plan import OUTPUT_VARIABLE, RUN_FOLDER_VARIABLE, SCRATCH_VARIABLE
from paceline.store.runs import RunFolder

LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"


class LauncherImage:
    def __init__(self, run: RunFolder, workdir: str) -> None:
        self._run, self._workdir = run, workdir
        self._lifeline, _ = os.pipe()  # the write end closes when this process dies

    def command(self, pod: Pod, container: Container, uid: str, scratch: Path) -> Command:
        declared = Sources().variables(pod, container, uid, lambda _, text: text)
        inherited = {"GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE, **os.environ, **declared}
        paths = filter(None, inherited.get("PYTHONPATH", "").split(os.pathsep))
        absolute = os.pathsep.join(str(Path(self._workdir, path)) for path in paths)
        variables = {
            **inherited,
            "PATH": path_with_this_python(inherited),
            "PYTHONPATH": python_path_with_alias({"PYTHONPATH": absolute}),
            RUN_FOLDER_VARIABLE: str(self._run.folder),
            OUTPUT_VARIABLE: self._run.output.path,
            SCRATCH_VARIABLE: str(scratch),
            LIFELINE_VARIABLE: str(self._lifeline),
        }
        # In the scratch folder, no file of the user's shadows a module of the launcher's.
        return Command(
            [sys.executable, *container.command[1:]], variables, scratch, [self._lifeline]
        )
