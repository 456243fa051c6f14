import os
import sys

from paceline.common.console import tell
from paceline.common.redaction import mask
from paceline.errors import DISK_ERRORS, Unreachable, UsageError, disk_trouble
from paceline.job.plan import EXIT_CRASHED, EXIT_FAILED, RUN_FOLDER_VARIABLE
from paceline.launch import startup_hook
from paceline.launch.lane import Lane
from paceline.launch.launcher import Launcher, Pod
from paceline.store.attempts import PodTrouble
from paceline.store.folder import Folder
from paceline.store.runs import RunFolder


def main() -> int:
    run = RunFolder(Folder.at(os.environ[RUN_FOLDER_VARIABLE]))
    plan = run.plan()
    try:
        startup_hook.run_once(plan)
        pod = Pod()
        if plan.data:
            from paceline.launch.staging import stage

            stage(run, plan)
    except UsageError as error:
        run.trouble.write(PodTrouble(plan.launch, mask(str(error)), is_final=True))
        return EXIT_FAILED
    except Unreachable as error:
        tell(mask(str(error)))
        return EXIT_CRASHED
    try:
        return (Lane(run, pod) if plan.search else Launcher(run, pod.index, pod)).serve()
    except OSError as error:
        if error.errno not in DISK_ERRORS:
            raise
        tell(disk_trouble(error, error.filename or run.folder))
        return EXIT_FAILED


if __name__ == "__main__":
    sys.exit(main())
