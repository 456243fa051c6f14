"""Send CPU tensors down the CUDA path of a copy. Its thread then really runs beside training.

Streams and events do nothing here, so this shows the host's logic and nothing of the GPU's order.
"""

import contextlib

import torch

from paceline.training.checkpoint import copies, slots, snapshots


class Anything:
    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return lambda *args: 0.0


def install(patch):
    patch(snapshots, "can_copy_ahead", lambda device: True)
    patch(slots.Memory, "pin", lambda memory: setattr(memory, "is_pinned", True))
    patch(copies, "_BYTES_WORTH_A_SIDE_STREAM", 1)
    for name in ("Event", "Stream", "current_stream"):
        patch(torch.cuda, name, Anything)
    patch(torch.cuda, "stream", contextlib.nullcontext)
    patch(torch.cuda, "is_current_stream_capturing", lambda: False)
