"""A thread in each rank that tells the launcher what the main thread is waiting for.

Use of the CPU cannot tell, since NCCL's waits spin. Nor can a stack, since a stuck kernel stops
Python at some later call.
"""

import atexit
import contextlib
import ctypes
import os
import sys
import threading
import time

import torch
import torch.distributed as dist

from paceline.common.heartbeat import Heartbeat

_LOOK_SECONDS = 0.25
_COLLECTIVES = ("/distributed_c10d.py", "/distributed/rendezvous.py")
_POLLS_FOR_OTHER_RANKS = "/paceline/training/neighbours.py"


class Probe(threading.Thread):
    def __init__(self, pulse: Heartbeat) -> None:
        super().__init__(name="probe", daemon=True)
        self._pulse, self._has_run_python = pulse, True
        self._note_python = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self._noted)
        atexit.register(self._note_exit, os.getpid())  # runs after the script's own handlers

    def run(self) -> None:
        pulse, beats = self._pulse, -1
        while True:
            time.sleep(_LOOK_SECONDS)
            before, beats = (beats, pulse.collectives), pulse.beats
            pulse.collectives = _collectives_begun()
            is_stuck = not self._has_run_python
            if (beats, pulse.collectives) != before:
                pulse.is_blocked = pulse.gpu_is_busy = False
                continue
            if not is_stuck:  # Python makes this call at the main thread's next instruction
                self._has_run_python = False
                ctypes.pythonapi.Py_AddPendingCall(self._note_python, None)
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
            file = frame.f_code.co_filename if frame else ""
            del frame  # which would keep its tensors alive
            pulse.gpu_is_busy = is_stuck and torch.cuda.is_initialized()
            if pulse.gpu_is_busy:  # already set, since the query itself may never return
                pulse.is_blocked = True
                pulse.gpu_is_busy = _is_any_gpu_busy()
            is_in_collective = is_stuck and file.endswith(_COLLECTIVES)
            is_polling = file.endswith(_POLLS_FOR_OTHER_RANKS)
            pulse.is_blocked = pulse.gpu_is_busy or is_in_collective or is_polling

    def _note_exit(self, rank_pid: int) -> None:
        """Shutdown stops this thread, and removes the signal handler that dumps stacks."""
        if os.getpid() == rank_pid:  # a fork of the rank shares its heartbeat
            self._pulse.is_exiting, self._pulse.dumps_stacks = True, False

    def _noted(self, _: object) -> int:
        self._has_run_python = True
        return 0


def _collectives_begun() -> int:
    """In the default group. A rank that has begun more than another is waiting for it."""
    with contextlib.suppress(RuntimeError, AttributeError):  # no group, or one that is ending
        return int(dist.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]
    return 0


def _is_any_gpu_busy() -> bool:
    has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    with contextlib.suppress(RuntimeError):  # a kernel has failed, so none runs
        for device in filter(has_context, range(torch.cuda.device_count())):
            with torch.cuda.device(device):  # or this thread would make a context on GPU 0
                if not torch.cuda.default_stream().query():
                    return True
    return False
