"""Turn a child of the launcher into a rank that runs the user's program as `python` would."""

import builtins
import contextlib
import ctypes
import dataclasses
import datetime
import faulthandler
import importlib
import os
import runpy
import shlex
import shutil
import signal
import sys
import time
import types
from pathlib import Path
from typing import Any, NoReturn

from paceline.common.console import listed
from paceline.common.determined import reject
from paceline.common.heartbeat import PULSE_VARIABLE, Phase, own_pulse
from paceline.common.process import as_status
from paceline.common.redaction import with_secrets
from paceline.common.seeds import rank_seed, seed_all, use_deterministic_kernels
from paceline.errors import Changed, InvalidHP
from paceline.job.plan import RUN_FOLDER_VARIABLE, SHELL_SUFFIXES, TERMINAL_VARIABLE, Plan, Program
from paceline.launch import launched_code
from paceline.launch.exceptions import report_exception, report_exit
from paceline.launch.rank_files import RankFiles
from paceline.search.space import filled_arguments
from paceline.store.folder import Folder
from paceline.store.runs import RunFolder

DUMP_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2

# Its frames are still on the stack, so it must outlive its place in sys.modules.
_held_group: list[object] = []
_launchers_main: list[types.ModuleType] = []


def become(
    plan: Plan, rank: int, files: RankFiles, edited: dict[str, str], *, in_place: bool
) -> NoReturn:
    """`edited` has the launched copy of each file that has changed since."""
    os.environ.setdefault("PYTHONBREAKPOINT", "paceline.launch.debugger.set_trace")
    os.environ[PULSE_VARIABLE] = str(files.pulse)
    os.environ["TORCHELASTIC_ERROR_FILE"] = str(files.folder / "error.json")
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if plan.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with contextlib.suppress(KeyError, OSError):  # for `input`, if the run has a terminal
        os.dup2(os.open(os.environ[TERMINAL_VARIABLE], os.O_RDONLY | os.O_NOCTTY), 0)
    if edited:
        launched_code.pass_on(edited, plan)
    if plan.program.kind == "command":
        _exec(_as_given(plan), files, edited)
    if not in_place:
        words = ["-m", __spec__.name, str(rank), str(files.folder)]
        os.execv(sys.executable, [sys.executable, *words])
    if edited:
        runpy.run_path(str(launched_code.HOOK))
    status = _run(_as_given(plan), rank, files)
    # Not os._exit, which would skip atexit and lose what unclosed files have buffered; and not
    # SystemExit, which would unwind through the launcher's frames.
    ctypes.pythonapi.Py_Exit(status)
    raise AssertionError


def _as_given(plan: Plan) -> Plan:
    """With this node's paths, the trial's values, and the secrets that are not stored."""
    plan = plan.as_run_here()
    program = dataclasses.replace(plan.program, args=with_secrets(filled_arguments(plan)))
    return dataclasses.replace(plan, program=program)


def _exec(plan: Plan, files: RankFiles, edited: dict[str, str]) -> NoReturn:
    os.chdir(plan.workdir)
    os.environ["PWD"], words = plan.workdir, [plan.program.target, *plan.program.args]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        words = _launched(_with_interpreter(words), edited)
        os.execvp(words[0], words)
    except Changed as error:
        report_exception(error, files)
    except OSError as error:
        print(f"paceline: cannot run {words[0]}: {error.strerror}", flush=True)
    os._exit(127)


def _with_interpreter(words: list[str]) -> list[str]:
    """So that a script runs without its run bit, or without a #! line."""
    if "/" not in words[0] or (
        not words[0].endswith(SHELL_SUFFIXES) and os.access(words[0], os.X_OK)
    ):
        return words
    with Path(words[0]).open("rb") as file:
        first = os.fsdecode(file.readline(256))
    interpreter = shlex.split(first[2:]) if first.startswith("#!") else []
    usual = sys.executable if words[0].endswith(".py") else shutil.which("bash") or "sh"
    return [*(interpreter or [usual]), *words]


def _launched(words: list[str], edited: dict[str, str]) -> list[str]:
    """A shell is handed the launched text of its script. Scripts that it calls cannot be."""
    left = {path: copy for path, copy in edited.items() if path.endswith(SHELL_SUFFIXES)}
    for index, word in enumerate(words[:4]):
        if index and words[index - 1].endswith("sh") and os.path.realpath(word) in left:
            text = Path(left.pop(os.path.realpath(word))).read_text(errors="surrogateescape")
            words = [*words[:index], "-c", text, *words[index:]]
            break
    if left:
        raise Changed(
            f"{listed(list(left))} has changed since the launch, and the command may call it. Undo "
            "that, or take it with `paceline resume`."
        )
    return words


def _run(plan: Plan, rank: int, files: RankFiles) -> int:
    own_pid = os.getpid()
    try:
        _watch(files)
        _put_off_nccl_timeout(plan)
        if plan.deterministic:
            use_deterministic_kernels()
        seed_all(rank_seed(plan.seed, rank))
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
        if isinstance(error, KeyboardInterrupt) and own_pulse().was_asked_to_stop:
            return as_status(-signal.SIGINT)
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

    from paceline.launch import debugger
    from paceline.launch.probe import Probe

    pulse = own_pulse()
    vars(sys.modules["pdb"])["set_trace"] = debugger.set_trace  # its own would find no keyboard
    faulthandler.enable()
    stack = os.open(files.stack, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.register(DUMP_SIGNAL, stack)
    pulse.dumps_stacks = True
    Probe(pulse).start()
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
    sys.exit(_run(_as_given(run.plan()), int(sys.argv[1]), RankFiles(Path(sys.argv[2]))))
