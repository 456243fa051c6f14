"""A node's job step. It runs the launcher, and tells it to stop when a line comes on its input."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from paceline.backends import strays
from paceline.backends.host.launchers import launcher_in
from paceline.common.hardware import interface_with
from paceline.common.process import LIFELINE_VARIABLE, as_status
from paceline.job import plan as names
from paceline.store.folder import Folder
from paceline.store.runs import RunFolder

# They describe this one task. A script that reads them would take each rank for the only one.
_OF_THE_TASK = re.compile(
    r"SLURM_(NTASKS|NPROCS|PROCID|LOCALID|NODEID|NNODES|GTIDS|TASKS?_|STEP_NUM)"
)


def main(peer: str) -> int:
    run, node = (
        RunFolder(Folder.at(os.environ[names.RUN_FOLDER_VARIABLE])),
        os.environ[names.NODE_NAME_VARIABLE],
    )
    unseen = run.plan().workdir if run.exists() else run.folder.path
    if not Path(unseen).is_dir() or not run.exists():
        print(f"paceline: node {node} cannot see {unseen}. Use the shared file system.")
        return names.EXIT_FAILED
    address, (lifeline, kept) = _address_towards(peer), os.pipe()
    variables = {
        "GLOO_SOCKET_IFNAME": interface_with(address) or "",
        **{name: value for name, value in os.environ.items() if not _OF_THE_TASK.match(name)},
        names.POD_ADDRESS_VARIABLE: address,
        LIFELINE_VARIABLE: str(lifeline),
    }
    with tempfile.TemporaryDirectory(prefix=strays.scratch_prefix(run)) as scratch:
        argv, variables = launcher_in(Path(scratch), run.plan(), variables)
        launcher = subprocess.Popen(
            argv, env=variables, cwd=scratch, stdin=subprocess.DEVNULL, pass_fds=[lifeline]
        )
        signal.signal(signal.SIGTERM, lambda *_: launcher.terminate())

        def obey() -> None:
            while os.read(0, 1):
                launcher.terminate()
            os.close(kept)  # the controller has died, so the launcher kills its ranks

        threading.Thread(target=obey, daemon=True).start()
        return as_status(launcher.wait())


def _address_towards(peer: str) -> str:
    """Ask the routing table, since a node's own name often leads to loopback. Nothing is sent."""
    family, _, _, _, target = socket.getaddrinfo(peer or "127.0.0.1", 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
