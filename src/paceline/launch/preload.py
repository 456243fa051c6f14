"""Pay for importing torch once, so that every rank of every attempt can be forked warm."""

import contextlib
import gc
import importlib
import os
import re
import sys
from pathlib import Path

from paceline.common import hardware
from paceline.job.plan import Plan

# A line of Python that sets a variable which torch or its libraries read as they are imported.
_SETS_A_VARIABLE_FOR_TORCH = re.compile(
    rb"""environ(\[|\.setdefault\()["'](OMP|KMP|MKL|OPENBLAS|PROTOCOL|TRITON|TORCH|PYTORCH)"""
    rb"""(?!_(CUDA_)?ALLOC_CONF(?!.*backend:)|_NCCL|_HOME|ELASTIC)\w*["'](\]\s*=[^=]|,)"""
)


def can_fork(plan: Plan) -> bool:
    """Forking without exec is unsafe on macOS, and once an import has touched a GPU's driver."""
    is_safe = sys.platform == "linux" and not hardware.is_gpu_driver_open()
    return is_safe and not plan.spawn and not _configures_torch(plan.as_run_here())


def _configures_torch(plan: Plan) -> bool:
    """Such a script counts on running before torch is imported."""
    script = Path(plan.workdir, plan.program.target)
    is_there = plan.program.kind == "script" and script.is_file()
    return is_there and bool(_SETS_A_VARIABLE_FOR_TORCH.search(script.read_bytes()))


def preload(plan: Plan) -> None:
    if plan.nproc * plan.most_pods > 1 or plan.search:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
    gc.disable()  # it would search these imports for garbage again and again, and find little
    if plan.program.kind != "command" or (plan.rank_variables and plan.nproc * plan.max_nodes > 1):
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
