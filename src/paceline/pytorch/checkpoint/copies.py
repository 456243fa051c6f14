"""Copy a state's tensors to the CPU as quickly as memory allows, since training waits for it."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

_THREADS = 4
_BYTES_WORTH_A_THREAD = 2**20


class Copies:
    """Uses the memory of the last state again: fresh pages take several times as long to fill."""

    def __init__(self) -> None:
        self._made: dict[tuple[Any, ...], torch.Tensor] = {}
        self._spare: dict[tuple[Any, ...], list[torch.Tensor]] = {}
        self._unfilled: list[tuple[torch.Tensor, torch.Tensor]] = []

    @contextlib.contextmanager
    def making(self) -> Iterator[None]:
        """Overwrites the copies of the last block. Those of this one are whole once it ends."""
        for (_, _, *form), copy in self._made.items():
            self._spare.setdefault(tuple(form), []).append(copy)
        self._made = {}
        try:
            yield
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(lambda pair: pair[0].copy_(pair[1]), self._unfilled))
        finally:
            self._spare, self._unfilled = {}, []

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_quantized
        if not is_plain or tensor.layout != torch.strided:
            return tensor.detach().to("cpu", copy=True)
        form = (tensor.dtype, tensor.shape, tensor.stride())
        key = (tensor.data_ptr(), tensor.device, *form)
        if key not in self._made:  # tied weights are stored once
            spare, source = self._spare.get(form), tensor.detach()
            copy = spare.pop() if spare else torch.empty_like(source, device="cpu")
            self._made[key] = copy
            # Another thread would not follow this one's CUDA stream.
            if source.is_cpu and source.nbytes >= _BYTES_WORTH_A_THREAD:
                self._unfilled.append((copy, source))
            else:
                copy.copy_(source)
        return self._made[key]
