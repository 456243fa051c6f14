"""Source a config's `startup-hook.sh` once as a pod starts, and carry its exports over."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from paceline.errors import UsageError
from paceline.job.plan import HOOK_FILE, NO_HOOK_VARIABLE, SCRATCH_VARIABLE, Plan

_DONE_VARIABLE = "PACELINE_HOOK_DONE"
_DUMP = "import json, os, sys; json.dump(dict(os.environ), open(sys.argv[1], 'w'))"
# By a trap, since a hook may well end with `exit 0`.
_SCRIPT = f"""\
paceline_dump=("$@"); set --
trap 'status=$?; set +x; "${{paceline_dump[@]}}"; exit $status' EXIT
trap 'echo "paceline: {HOOK_FILE} has failed at: $BASH_COMMAND" >&2' ERR
set -e
if [[ $(<{HOOK_FILE}) == *$'\\r'* ]]; then  # as Windows saves it
  source <(tr -d '\\r' <{HOOK_FILE})
else
  source ./{HOOK_FILE}
fi
"""


def run_once(plan: Plan) -> None:
    """If there is a hook to run, this process starts anew in the environment that it leaves."""
    if not plan.has_hook or os.getenv(NO_HOOK_VARIABLE) or os.environ.pop(_DONE_VARIABLE, None):
        return
    if not shutil.which("bash"):
        raise UsageError(f"{HOOK_FILE} needs bash, which is not here. Use an image that has it.")
    dump = Path(os.environ[SCRATCH_VARIABLE], "exports.json")
    command = ["bash", "-c", _SCRIPT, HOOK_FILE, sys.executable, "-I", "-S", "-c", _DUMP, str(dump)]
    for _ in range(min(plan.max_restarts, 1) + 1):  # a second try, for a download that broke
        if (status := subprocess.call(command, cwd=plan.as_run_here().workdir)) == 0:
            break
    if status:
        raise UsageError(
            f"{HOOK_FILE} exited with status {status}; its output is in the logs. Mend it or, "
            f"if it is not needed here, pass --env {NO_HOOK_VARIABLE}=1."
        )
    exports = json.loads(dump.read_text()) if dump.exists() else dict(os.environ)
    dump.unlink(missing_ok=True)
    ours = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    workdir = plan.as_run_here().workdir  # what a relative entry is meant from
    theirs = [str(Path(workdir, p)) for p in exports.get("PYTHONPATH", "").split(os.pathsep) if p]
    exports["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*theirs, *filter(None, ours)]))
    is_activated = any(exports.get(n) != os.getenv(n) for n in ("VIRTUAL_ENV", "CONDA_PREFIX"))
    python = (is_activated and shutil.which("python3", path=exports["PATH"])) or sys.executable
    os.execve(python, [python, "-m", "paceline.launch"], {**exports, _DONE_VARIABLE: "1"})
