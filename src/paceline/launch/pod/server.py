"""A model server's first process in a pod: it installs what `--pip` names, and serves."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from paceline.common.process import python_path
from paceline.job.plan import PAYLOAD_FOLDER, SERVER_FILE, WORK_FOLDER
from paceline.launch.pod import boot
from paceline.launch.pod.packages import modules_in, pip_command

_SERVE = "import sys; from paceline.serving.server import serve_as_told; serve_as_told(sys.argv[1])"


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # a first process ignores it otherwise
    if sys.version_info < (3, 11):  # as for uvicorn
        boot.fail("the model server needs Python 3.11 or later. Choose another image by --image")
    settings, work = Path(PAYLOAD_FOLDER, SERVER_FILE), Path(WORK_FOLDER)
    for name in ("HOME", "TMPDIR"):  # the user may have no home, and the root may be read-only
        if name == "TMPDIR" or not os.access(os.environ.get(name, "/"), os.W_OK):
            (work / name.lower()).mkdir(exist_ok=True)
            os.environ[name] = str(work / name.lower())
    os.environ.setdefault("USER", "paceline")
    wanted = json.loads(settings.read_text())["pip"]
    if wanted and subprocess.call(pip_command(wanted, work / "packages")):
        boot.fail(
            f"pip could not install {', '.join(wanted)}. Fix --pip, or name an index by --secret "
            "PIP_INDEX_URL"
        )
    paths = [sys.path[0], modules_in(work / "packages"), *python_path(os.environ)]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    os.chdir(work)
    os.execv(sys.executable, [sys.executable, "-c", _SERVE, str(settings)])
