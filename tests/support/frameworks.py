"""Run a framework's script on real ranks, plainly or as attempts of a run.

The ranks are forked from this process, so that the frameworks are imported once. Only they are
patched by an adapter.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import paceline
from paceline.store.attempts import Attempts
from paceline.store.runs import Store
from paceline.training import call_site
from paceline.training.current_run import current_run
from support.cli import wait_for
from support.servers import reserved_port

PREEMPTED = "preempted"
_KILLED = 9


@dataclass
class Ending:
    results: list
    output: str

    @property
    def notices(self):
        return [line[10:] for line in self.output.splitlines() if line.startswith("paceline: ")]


class Job:
    """A run of `script.train` in a folder of its own. Without `is_run`, paceline is not there."""

    def __init__(self, name, script, options, ranks=1, is_run=True):
        self.script, self.options, self.ranks = script, options, ranks
        self.folder, self.run = Path(name).absolute(), None
        self.folder.mkdir()
        self._attempts = []
        if is_run:
            (self.folder / "train.py").touch()
            self.run = paceline.submit(self.folder / "train.py", name=name, paused=True)

    def attempt(self, stop_at=None, kill_at=None):
        """Train until the end, a SIGTERM or a SIGKILL."""
        self._attempts.append(SimpleNamespace(start=SimpleNamespace(time=time.time())))
        with reserved_port() as port, tempfile.TemporaryDirectory() as folder:
            start = multiprocessing.get_context("fork").Process
            processes = [
                start(target=self._rank, args=(rank, port, Path(folder), stop_at, kill_at))
                for rank in range(self.ranks)
            ]

            def has_ended():
                """After a failure, the other ranks may wait for ever."""
                codes = {each.exitcode for each in processes}
                return None not in codes or codes - {None, 0, _KILLED}

            try:
                for process in processes:
                    process.start()
                # Not `join`, which also waits for the loader workers that a rank leaves behind.
                wait_for(has_ended, pause=0.005)
            finally:
                for process in processes:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
            output = Path(folder, "output").read_text()
            files = [Path(folder, str(rank)) for rank in range(self.ranks)]
            assert kill_at or all(file.exists() for file in files), output
            return Ending([pickle.loads(f.read_bytes()) for f in files if f.exists()], output)

    def resume_with(self, options):
        """As after `paceline resume`, which unlike a restart takes changes."""
        self.options, stored = options, Store().run(self.run.name).job
        job = stored.read()
        job["plan"]["launch"] += 1
        stored.write(job)
        return self.attempt()

    def through_stops(self, steps):
        """The ending after a preemption at each of the steps, with the output of all attempts."""
        output = ""
        for step in (*steps, None):
            ending = self.attempt(stop_at=step)
            output += ending.output
            if ending.results[0] != PREEMPTED:
                break
        return Ending(ending.results, output)

    def history(self):
        return [(report.group, report.step, report.metrics) for report in self.run.metrics()]

    def _rank(self, rank, port, folder, stop_at, kill_at):
        os.setpgid(0, 0)
        os.chdir(self.folder)
        sys.stdout = sys.stderr = (folder / "output").open("a", buffering=1)
        if self.ranks > 1:
            variables = dict.fromkeys(("RANK", "LOCAL_RANK"), rank) | {"MASTER_PORT": port}
            variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), self.ranks)
            variables |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "GROUP_RANK": 0}
            os.environ.update({k: str(v) for k, v in variables.items()}, TORCHELASTIC_RUN_ID="t")
        if self.run:
            os.environ["PACELINE_RUN_FOLDER"] = str(self.run.path)
            Attempts.history = lambda _: self._attempts  # no launcher counts them here
            call_site._is_the_scripts = lambda frame: frame.f_globals is vars(self.script)
            _attach_adapters()
        signalled = []

        def after_step(step):
            if step == kill_at:
                os._exit(_KILLED)
            if stop_at and step >= stop_at and not signalled:
                # From outside, as a loader's worker obeys its parent.
                kill = ["sh", "-c", f"kill -TERM -{os.getpid()}"]
                signalled.append(subprocess.run(kill, start_new_session=True))

        try:
            result = self.script.train(self.options, after_step)
        except SystemExit as request:
            result = PREEMPTED if request.code == 143 else request
        except paceline.errors.PacelineError as error:
            result = error
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        (folder / str(rank)).write_bytes(pickle.dumps(result))
        os._exit(0)


def _attach_adapters():
    from paceline.integrations import lightning, tensorboard, transformers
    from paceline.training import console, vote

    current_run.cache_clear()
    console._shown.clear()
    vote._MOST_STEPS_BETWEEN_VOTES = 1  # so that a signal stops several ranks at that very step
    for name, integration in {
        os.environ.get("TEST_LIGHTNING", "lightning.pytorch"): lightning,
        "transformers.trainer": transformers,
        "torch.utils.tensorboard.writer": tensorboard,
    }.items():
        if name in sys.modules:
            integration.attach(sys.modules[name])


def assert_exact(script, options, ranks, stops, allowed="resuming at"):
    """Hold a run to two oracles: the script without paceline, and the run without preemptions."""
    plain = Job("plain", script, options, ranks, is_run=False).attempt()
    calm, stormy = (Job(name, script, options, ranks) for name in ("calm", "stormy"))
    undisturbed, resumed = calm.attempt(), stormy.through_stops(stops)
    assert undisturbed.results == plain.results, undisturbed.output
    assert not undisturbed.notices
    assert resumed.notices, "it was never preempted"
    assert [text for text in resumed.notices if not text.startswith(("resuming at", allowed))] == []
    assert resumed.results == plain.results
    assert stormy.history() == calm.history() != []
    return stormy
