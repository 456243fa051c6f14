"""Turn a child of the launcher into a rank that runs the user's program as `python` would.

Where forking is safe, the launcher preloads torch and the rank runs in the fork. Otherwise the
child executes this module in a fresh interpreter.
"""

import builtins
import contextlib
import ctypes
import dataclasses
import gc
import importlib
import os
import re
import runpy
import shlex
import shutil
import signal
import sys
import types
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

from paceline.common import hardware
from paceline.common.console import listed
from paceline.common.determined import reject
from paceline.common.heartbeat import HEARTBEAT_VARIABLE, own_heartbeat
from paceline.common.process import as_status, python_path
from paceline.common.records import dump_json
from paceline.common.redaction import with_secrets
from paceline.common.seeds import rank_seed, seed_all, use_deterministic_kernels
from paceline.common.shared_files import SNAPSHOTS_VARIABLE
from paceline.errors import Changed, InvalidHP
from paceline.job.plan import RUN_FOLDER_VARIABLE, SHELL_SUFFIXES, TERMINAL_VARIABLE, Plan, Program
from paceline.launch import launched_code
from paceline.launch.rank_files import RankFiles, report_exception, report_exit
from paceline.search.space import program_args
from paceline.store.attempts import Start
from paceline.store.folder import Folder
from paceline.store.runs import RunFolder
from paceline.store.spool import patient

# A line of Python that sets a variable which torch or its libraries read as they are imported.
_SETS_A_VARIABLE_FOR_TORCH = re.compile(
    rb"""environ(\[|\.setdefault\()["'](OMP|KMP|MKL|OPENBLAS|PROTOCOL|TRITON|TORCH|PYTORCH)"""
    rb"""(?!_(CUDA_)?ALLOC_CONF(?!.*backend:)|_NCCL|_HOME|ELASTIC)\w*["'](\]\s*=[^=]|,)"""
)
_INTEGRATIONS_HOOK = Path(__file__).parents[1] / "integrations/site/sitecustomize.py"
_LONGEST_VALUE = 100_000  # Linux starts no program with a variable over 128 KiB
# The launcher's `__main__` still has frames on the stack, so it must outlive its sys.modules entry.
_launchers_main: list[types.ModuleType] = []


def can_fork(plan: Plan) -> bool:
    """Forking without exec is unsafe on macOS, and once an import has touched a GPU's driver."""
    is_safe = sys.platform == "linux" and not hardware.is_gpu_driver_open()
    return is_safe and not plan.spawn and not _configures_torch(plan.as_run_here())


def _configures_torch(plan: Plan) -> bool:
    """Return True if the script sets an environment variable that torch reads on import."""
    script = Path(plan.workdir, plan.program.target)
    is_there = plan.program.kind == "script" and script.is_file()
    return is_there and bool(_SETS_A_VARIABLE_FOR_TORCH.search(script.read_bytes()))


def preload(plan: Plan) -> None:
    """Import torch once, so that every rank of every attempt can be forked with it loaded."""
    if plan.nproc * plan.most_pods > 1 or plan.search:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
    gc.disable()  # it would search these imports for garbage again and again, and find little
    has_several = plan.max_nodes > 1 or (plan.rank_variables and plan.nproc > 1)
    if plan.program.kind != "command" or has_several:
        importlib.import_module("torch.distributed")  # for the TCPStore
    if can_fork(plan) and plan.program.kind != "command":
        importlib.import_module("torch._dynamo")  # the first optimizer would pull it in
        importlib.import_module("paceline.pytorch")
        importlib.import_module("paceline.launch.probe")
        with contextlib.suppress(ImportError):  # the first report of each attempt would
            importlib.import_module("tensorboard.compat.proto.event_pb2")
            importlib.import_module("tensorboard.summary.writer.record_writer")
        if plan.deterministic:
            importlib.import_module("torch._inductor.config")  # as the switch would
    gc.freeze()  # a collection in a rank would otherwise copy the pages that all of them share
    gc.enable()


def set_rank_environment(
    run_name: str,
    plan: Plan,
    start: Start,
    rank: int,
    files: RankFiles,
    snapshot_memory: str,
    set_by_user: Collection[str],
) -> None:
    """Set this process's variables. It is the forked child that is about to become the rank."""
    for name, value in _job_variables(run_name, plan, start, rank).items():
        if name not in set_by_user:
            os.environ[name] = str(value)
    os.environ[HEARTBEAT_VARIABLE] = str(files.heartbeat)
    os.environ[SNAPSHOTS_VARIABLE] = snapshot_memory
    os.environ["TORCHELASTIC_ERROR_FILE"] = str(files.folder / "error.json")
    os.environ.setdefault("PYTHONBREAKPOINT", "paceline.launch.debugger.set_trace")
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if plan.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def _job_variables(run_name: str, plan: Plan, start: Start, rank: int) -> dict[str, object]:
    """Return the variables that torchrun and Determined would set."""
    node, nodes = rank // start.nproc, len(start.members)
    variables: dict[str, object] = {}
    if plan.rank_variables or plan.experiment or nodes > 1:
        variables |= {"MASTER_ADDR": start.address, "MASTER_PORT": start.port}
    if plan.rank_variables:  # torchrun's
        may_restart = plan.may_restart_any_script or plan.imports_trainer
        variables |= {
            **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), start.world_size),
            "LOCAL_RANK": rank % start.nproc,
            "LOCAL_WORLD_SIZE": start.nproc,
            "GROUP_RANK": node,
            "GROUP_WORLD_SIZE": nodes,
            "ROLE_NAME": "default",
            "TORCHELASTIC_RUN_ID": run_name,
            "TORCHELASTIC_RESTART_COUNT": start.number - 1,
            "TORCHELASTIC_MAX_RESTARTS": plan.max_restarts if may_restart else 0,
            "TORCHELASTIC_USE_AGENT_STORE": start.world_size > 1,
        }
    elif nodes > 1:  # for the program's own launcher; torchrun reads its flags from PET_
        variables |= {
            **dict.fromkeys(("NODE_RANK", "PET_NODE_RANK"), node),
            **dict.fromkeys(("NNODES", "PET_NNODES"), nodes),
            "PET_MASTER_ADDR": start.address,
            "PET_MASTER_PORT": start.port,
        }
    if plan.experiment and len(config := dump_json(plan.experiment.config)) < _LONGEST_VALUE:
        variables["DET_EXPERIMENT_CONFIG"] = config
    return variables


def run_rank(plan: Plan, rank: int, files: RankFiles, edited: dict[str, str]) -> NoReturn:
    """Run the program. `edited` maps each file edited since the launch to its launched copy."""
    in_place = can_fork(plan)
    with contextlib.suppress(KeyError, OSError):  # for `input`, if the run has a terminal
        os.dup2(os.open(os.environ[TERMINAL_VARIABLE], os.O_RDONLY | os.O_NOCTTY), 0)
    if edited:
        launched_code.use_copies(edited, plan)
    paths = [str(_INTEGRATIONS_HOOK.parent), *python_path(os.environ)]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    os.environ["PACELINE_ADAPTERS"] = "1" if plan.adapters else ""
    if plan.program.kind == "command":
        _exec(_resolved(plan), files, edited)
    if not in_place:
        argv = ["-m", __spec__.name, str(rank), str(files.folder)]
        os.execv(sys.executable, [sys.executable, *argv])
    if edited:
        runpy.run_path(str(launched_code.HOOK))
    runpy.run_path(str(_INTEGRATIONS_HOOK))
    status = _run(_resolved(plan), rank, files)
    # Not os._exit, which would skip atexit and lose what unclosed files have buffered; and not
    # SystemExit, which would unwind through the launcher's frames.
    ctypes.pythonapi.Py_Exit(status)
    raise AssertionError


def _resolved(plan: Plan) -> Plan:
    """Fill in this node's paths, the trial's values, and the secrets that are not stored."""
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
    """Prepend an interpreter, so that a script runs without its run bit or a #! line."""
    if "/" not in argv[0] or (not argv[0].endswith(SHELL_SUFFIXES) and os.access(argv[0], os.X_OK)):
        return argv
    with Path(argv[0]).open("rb") as file:
        first = os.fsdecode(file.readline(256))
    interpreter = shlex.split(first[2:]) if first.startswith("#!") else []
    usual = sys.executable if argv[0].endswith(".py") else shutil.which("bash") or "sh"
    return [*(interpreter or [usual]), *argv]


def _with_launched_script(argv: list[str], edited: dict[str, str]) -> list[str]:
    """Pass a shell the launched text of its script. Raise if one that it calls is edited."""
    left = {path: copy for path, copy in edited.items() if path.endswith(SHELL_SUFFIXES)}
    for index, arg in enumerate(argv[:4]):
        if index and argv[index - 1].endswith("sh") and os.path.realpath(arg) in left:
            text = Path(left.pop(os.path.realpath(arg))).read_text(errors="surrogateescape")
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
        if isinstance(error, KeyboardInterrupt) and own_heartbeat().was_asked_to_stop:
            return as_status(-signal.SIGINT)
        report_exception(error, files)
        return 1
    return 0


def _forget_preloaded_package() -> None:
    """Make the script's import run `paceline.pytorch` again, which acts on being imported."""
    sys.modules.pop("paceline.pytorch", None)
    vars(sys.modules["paceline"]).pop("pytorch", None)


def _run_as_main(program: Program) -> None:
    """Run the program in a lasting `__main__`, as exit handlers and spawned processes expect."""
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
    run = patient(RunFolder(Folder.at(os.environ[RUN_FOLDER_VARIABLE])))
    sys.exit(_run(_resolved(run.plan()), int(sys.argv[1]), RankFiles(Path(sys.argv[2]))))
