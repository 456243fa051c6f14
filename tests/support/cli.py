"""Drive the real `paceline` command, and wait on conditions."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PACELINE = [sys.executable, "-m", "paceline"]


def wait_for(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {condition}"
        time.sleep(pause)
    return value


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return name


def marked_processes():
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_marked = process.environ().get("TEST_MARK") == os.environ["TEST_MARK"]
            if is_marked and process.pid != os.getpid():
                found.append(process)
    return found


class Background:
    def __init__(self, words, cgroup=None):
        enter = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', cgroup] if cgroup else []
        self._output = tempfile.NamedTemporaryFile()  # noqa: SIM115 - lives as long as the object
        self.process = subprocess.Popen(
            [*enter, *PACELINE, *words],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            start_new_session=True,
        )

    @property
    def output(self):
        return Path(self._output.name).read_text()

    def finish(self, status=0):
        assert self.process.wait(200) == status, self.output
        return self.output


class Cli:
    def __call__(self, *words, status=0, cgroup=None):
        """Standard output and error together."""
        return self.start(*words, cgroup=cgroup).finish(status)

    def start(self, *words, cgroup=None):
        return Background([str(word) for word in words], cgroup)

    def json(self, *words, status=0):
        done = subprocess.run([*PACELINE, *words, "--json"], stdout=subprocess.PIPE)
        assert done.returncode == status
        return json.loads(done.stdout)

    def wait_until_no_process_is_left(self):
        wait_for(lambda: not marked_processes(), seconds=20)
