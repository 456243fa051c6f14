"""The controller's rules, with a shell command in place of each launcher."""

import os
from pathlib import Path

from support.cli import wait_for

from paceline.backends.host.launchers import LauncherController, Node
from paceline.backends.host.process import Command
from paceline.frontends.compose import compose
from paceline.job.options import Options
from paceline.job.status import State
from paceline.store.folder import Folder
from paceline.store.logs import LogWriter
from paceline.store.runs import RunFolder


class ShellNodes(LauncherController):
    def __init__(self, folder, *scripts):
        self.scripts = scripts
        run = RunFolder(Folder.at(folder / "t"))
        submission = compose(["true"], None, Options(nodes=2, max_restarts=0)).with_job(name="t")
        run.job.write(submission.job.to_json())
        super().__init__(run, submission)

    def start_node(self, name, index):
        command = Command(["sh", "-c", self.scripts[index]], os.environ, Path.cwd())
        return Node(name, self.process_for(command, LogWriter(self.run.logs, name)), lambda: None)

    def has_failed_and_ended(self):
        self.poll()
        self.reconcile()
        seen = self.observe()
        return seen.conditions[-1].type is State.FAILED and not seen.has_live_nodes


def test_a_failure_names_the_node_that_failed_and_not_one_that_was_stopped_for_it(tmp_path):
    controller = ShellNodes(tmp_path, "exec sleep 600", "exit 3")
    try:
        wait_for(controller.has_failed_and_ended)
    finally:
        controller.kill()
    assert controller.observe().failure.message.startswith("pod t-worker-1 exited with status 3")
