"""Turn a child of the launcher into a rank that runs the user's program as `python` would."""

import builtins
import ctypes
import datetime
import faulthandler
import importlib
import os
import runpy
import signal
import sys
import time
import types
from pathlib import Path
from typing import Any, NoReturn

from paceline.errors import InvalidHP
from paceline.launch.exceptions import report_exception, report_exit
from paceline.launch.gpu_faults import answer_about_gpu
from paceline.launch.rank_files import RankFiles
from paceline.plan import RUN_FOLDER_VARIABLE, Plan, Program
from paceline.pulse import PULSE_VARIABLE, Phase, own_pulse
from paceline.seeds import rank_seed, seed_all, use_deterministic_kernels
from paceline.store.folder import Folder
from paceline.store.runs import RunFolder
from paceline.trial_contract import reject

DUMP_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2

# Its frames are still on the stack, so it must outlive its place in sys.modules.
_held_group: list[object] = []
_launchers_main: list[types.ModuleType] = []


def become(plan: Plan, files: RankFiles, *, in_place: bool) -> NoReturn:
    plan = plan.as_run_here()
    os.environ[PULSE_VARIABLE] = str(files.pulse)
    os.environ["TORCHELASTIC_ERROR_FILE"] = str(files.folder / "error.json")
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if plan.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if plan.program.kind == "command":
        _exec(plan)
    if not in_place:
        os.execv(sys.executable, [sys.executable, "-m", __spec__.name, str(files.folder)])
    status = _run(plan, files)
    # Not os._exit, which would skip atexit and lose what unclosed files have buffered; and not
    # SystemExit, which would unwind through the launcher's frames.
    ctypes.pythonapi.Py_Exit(status)
    raise AssertionError


def _exec(plan: Plan) -> NoReturn:
    os.chdir(plan.workdir)
    os.environ["PWD"] = plan.workdir
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvp(plan.program.target, [plan.program.target, *plan.program.args])
    except OSError as error:
        print(f"paceline: cannot run {plan.program.target}: {error.strerror}", flush=True)
        os._exit(127)


def _run(plan: Plan, files: RankFiles) -> int:
    own_pid = os.getpid()
    try:
        _watch(files)
        _put_off_nccl_timeout(plan)
        if plan.deterministic:
            use_deterministic_kernels()
        seed_all(rank_seed(plan.seed, int(os.environ["RANK"])))
        _forget_warm_import()
        os.chdir(plan.workdir)
        os.environ["PWD"] = plan.workdir
        try:
            _run_as_main(plan.program)
        except InvalidHP as rejection:  # raised outside `init`, as beside a Loop
            reject(rejection)
    except SystemExit as exit_request:
        return report_exit(exit_request, files)
    except BaseException as error:
        if os.getpid() != own_pid:  # the script forked
            raise
        report_exception(error, files)
        return 1
    return 0


def _forget_warm_import() -> None:
    """The package acts on a script's import of it. Its modules stay loaded, so that is quick."""
    sys.modules.pop("paceline.pytorch", None)
    vars(sys.modules["paceline"]).pop("pytorch", None)


def _run_as_main(program: Program) -> None:
    """In a `__main__` that stays, as exit handlers and spawned processes expect."""
    main = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    _launchers_main.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    sys.argv = [program.target, *program.args]
    path = Path(program.target).absolute()
    first = str(path.resolve().parent if program.kind == "script" else Path.cwd())
    sys.path[: 0 if getattr(sys.flags, "safe_path", False) else 1] = [first]
    importlib.invalidate_caches()
    if program.kind == "module":
        runpy._run_module_as_main(program.target)  # type: ignore[attr-defined]  # what -m calls
    else:
        main.__file__ = str(path)
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _watch(files: RankFiles) -> None:
    """Let the launcher see stacks, and the steps of a script that has its own loop."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    pulse = own_pulse()
    faulthandler.enable()
    faulthandler.register(DUMP_SIGNAL, os.open(files.stack, os.O_WRONLY | os.O_CREAT, 0o600))
    pulse.dumps_stacks = True
    answer_about_gpu(pulse)
    last_step_at: list[float] = []

    def count_step(*_: Any) -> None:
        if pulse.phase in (Phase.STARTING, Phase.OWN_LOOP):
            now = time.monotonic()
            if last_step_at:
                pulse.step_seconds = now - last_step_at.pop()
                pulse.train_seconds += pulse.step_seconds
            last_step_at.append(now)
            pulse.step += 1
            pulse.beat(Phase.OWN_LOOP)
            _hold_process_group()

    register_optimizer_step_post_hook(count_step)


def _put_off_nccl_timeout(plan: Plan) -> None:
    """For groups that the script makes without a timeout: the watch comes first."""
    from torch.distributed import distributed_c10d

    if default := distributed_c10d.default_pg_nccl_timeout:  # type: ignore[attr-defined]
        wanted = datetime.timedelta(seconds=2 * plan.hang_timeout)
        distributed_c10d.default_pg_nccl_timeout = max(default, wanted)  # type: ignore[attr-defined]


def _hold_process_group() -> None:
    """Or a DDP model may be the last to hold it, and deadlock as it is freed.

    It would wait for gloo's threads with the GIL held, which one of them may still need.
    """
    import torch.distributed as dist

    group = dist.group.WORLD
    if group is not None and group not in _held_group and dist.get_backend() == "gloo":
        _held_group[:] = [group]


if __name__ == "__main__":
    run = RunFolder(Folder.at(os.environ[RUN_FOLDER_VARIABLE]))
    sys.exit(_run(run.plan().as_run_here(), RankFiles(Path(sys.argv[1]))))
