"""Pay for importing torch once, so that every rank of every attempt can be forked warm."""

import gc
import importlib
import os
import sys

from paceline import gpus
from paceline.plan import Plan


def can_fork(plan: Plan) -> bool:
    """Forking without exec is unsafe on macOS, and once an import has touched a GPU's driver."""
    return sys.platform == "linux" and not plan.spawn and not gpus.is_driver_open()


def up(plan: Plan) -> None:
    if plan.nproc * plan.most_pods > 1 or plan.search:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
    gc.disable()  # it would search these imports for garbage again and again, and find little
    importlib.import_module("paceline.launch.agent")
    if can_fork(plan) and plan.program.kind != "command":
        importlib.import_module("torch._dynamo")  # the first optimizer would pull it in
        importlib.import_module("paceline.pytorch")
        if plan.deterministic:
            importlib.import_module("torch._inductor.config")  # as the switch would
    gc.freeze()  # a collection in a rank would otherwise copy the pages that all of them share
    gc.enable()
