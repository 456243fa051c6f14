"""Turn a child of the launcher into a rank that runs the user's program as `python` would."""

import builtins
import contextlib
import ctypes
import dataclasses
import importlib
import os
import runpy
import shlex
import shutil
import signal
import sys
import types
from pathlib import Path
from typing import NoReturn

from paceline.common.console import listed
from paceline.common.determined import reject
from paceline.common.heartbeat import own_pulse
from paceline.common.process import as_status
from paceline.common.redaction import with_secrets
from paceline.common.seeds import rank_seed, seed_all, use_deterministic_kernels
from paceline.errors import Changed, InvalidHP
from paceline.job.plan import RUN_FOLDER_VARIABLE, SHELL_SUFFIXES, TERMINAL_VARIABLE, Plan, Program
from paceline.launch import launched_code
from paceline.launch.exceptions import report_exception, report_exit
from paceline.launch.rank_files import RankFiles
from paceline.search.space import program_args
from paceline.store.folder import Folder
from paceline.store.runs import RunFolder

# The launcher's `__main__` still has frames on the stack, so it must outlive its sys.modules entry.
_launchers_main: list[types.ModuleType] = []


def run_rank(
    plan: Plan, rank: int, files: RankFiles, edited: dict[str, str], *, in_place: bool
) -> NoReturn:
    """`edited` has the launched copy of each file that has changed since."""
    with contextlib.suppress(KeyError, OSError):  # for `input`, if the run has a terminal
        os.dup2(os.open(os.environ[TERMINAL_VARIABLE], os.O_RDONLY | os.O_NOCTTY), 0)
    if edited:
        launched_code.use_copies(edited, plan)
    if plan.program.kind == "command":
        _exec(_resolved(plan), files, edited)
    if not in_place:
        argv = ["-m", __spec__.name, str(rank), str(files.folder)]
        os.execv(sys.executable, [sys.executable, *argv])
    if edited:
        runpy.run_path(str(launched_code.HOOK))
    status = _run(_resolved(plan), rank, files)
    # Not os._exit, which would skip atexit and lose what unclosed files have buffered; and not
    # SystemExit, which would unwind through the launcher's frames.
    ctypes.pythonapi.Py_Exit(status)
    raise AssertionError


def _resolved(plan: Plan) -> Plan:
    """With this node's paths, the trial's values, and the secrets that are not stored."""
    plan = plan.as_run_here()
    program = dataclasses.replace(plan.program, args=with_secrets(program_args(plan)))
    return dataclasses.replace(plan, program=program)


def _exec(plan: Plan, files: RankFiles, edited: dict[str, str]) -> NoReturn:
    os.chdir(plan.workdir)
    os.environ["PWD"], argv = plan.workdir, [plan.program.target, *plan.program.args]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        argv = _with_launched_script(_with_interpreter(argv), edited)
        os.execvp(argv[0], argv)
    except Changed as error:
        report_exception(error, files)
    except OSError as error:
        print(f"paceline: cannot run {argv[0]}: {error.strerror}", flush=True)
    os._exit(127)


def _with_interpreter(argv: list[str]) -> list[str]:
    """So that a script runs without its run bit, or without a #! line."""
    if "/" not in argv[0] or (not argv[0].endswith(SHELL_SUFFIXES) and os.access(argv[0], os.X_OK)):
        return argv
    with Path(argv[0]).open("rb") as file:
        first = os.fsdecode(file.readline(256))
    interpreter = shlex.split(first[2:]) if first.startswith("#!") else []
    usual = sys.executable if argv[0].endswith(".py") else shutil.which("bash") or "sh"
    return [*(interpreter or [usual]), *argv]


def _with_launched_script(argv: list[str], edited: dict[str, str]) -> list[str]:
    """A shell is handed the launched text of its script. Scripts that it calls cannot be."""
    left = {path: copy for path, copy in edited.items() if path.endswith(SHELL_SUFFIXES)}
    for index, word in enumerate(argv[:4]):
        if index and argv[index - 1].endswith("sh") and os.path.realpath(word) in left:
            text = Path(left.pop(os.path.realpath(word))).read_text(errors="surrogateescape")
            argv = [*argv[:index], "-c", text, *argv[index:]]
            break
    if left:
        raise Changed(
            f"{listed(list(left))} has changed since the launch, and the command may call it. Undo "
            "that, or take it with `paceline resume`."
        )
    return argv


def _run(plan: Plan, rank: int, files: RankFiles) -> int:
    own_pid = os.getpid()
    try:
        from paceline.launch.probe import instrument  # it imports torch, which commands do without

        instrument(plan, files)
        if plan.deterministic:
            use_deterministic_kernels()
        seed_all(rank_seed(plan.seed, rank))
        _forget_preloaded_package()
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


def _forget_preloaded_package() -> None:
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


if __name__ == "__main__":
    run = RunFolder(Folder.at(os.environ[RUN_FOLDER_VARIABLE]))
    sys.exit(_run(_resolved(run.plan()), int(sys.argv[1]), RankFiles(Path(sys.argv[2]))))
