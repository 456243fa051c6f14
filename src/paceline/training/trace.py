"""A rank's part in `paceline verify`: trace each step, save and die on cue, and stop early."""

import functools
import os
import signal
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from paceline.job.plan import Tracing
from paceline.store.traces import Kind, TracedStep, TraceWriter, Values
from paceline.store.undo import own_journal
from paceline.training.checkpoint.writer import TIMER
from paceline.training.current_run import current_run
from paceline.training.parallel import unwrapped
from paceline.training.variables import checksum, script_variables

if TYPE_CHECKING:
    from paceline.training.session import Session

_STEPS_INTO_AN_EPOCH = 4


class _Process:
    """What a rank's tracers share, since a script may train several times."""

    def __init__(self, rank: int) -> None:
        run = current_run()
        assert run is not None
        self.attempt = len(run.files.attempts.history())
        self.writer = TraceWriter(run.files, self.attempt, rank)
        self.steps, self.began = 0, time.monotonic()


_process = functools.cache(_Process)


class Tracer:
    """Every rank calls these methods at the same steps. Outside `verify`, there is no tracer."""

    def __init__(self, session: "Session", tracing: Tracing) -> None:
        self._session, self._tracing, self._replica = session, tracing, session.replica
        self._process = _process(self._replica.distributed.rank)
        self._step, self._repeat = session.progress.step, 0
        self._is_fresh = not session.start.is_own
        self._training: Values = {}
        self._before: Values = {}
        self._roots: dict[str, object] = {}
        self._epoch = self._later_steps = 0
        self._first_epoch: int | None = None
        self._is_at_save_point = self._has_saved = False

    def note_batch(self, batch: object, epoch: int, **roots: object) -> None:
        """Call this before each batch is trained on. `roots` hold the script's variables too."""
        if not self._training:
            if not self._process.steps:
                own_journal().note_training()
            self._epoch, self._roots = epoch, roots
            self._before = self._variables()
        if self._is_fresh:
            self._is_fresh = False
            self._training[Kind.INITIAL_WEIGHT.value] = _checksums(self._weights())
        batches = self._training.setdefault(Kind.BATCH.value, {})
        batches[str(len(batches))] = checksum(batch)

    def note_save_point(self) -> None:
        """Save, if the kill of this attempt comes after the next step."""
        session, kills = self._session, self._tracing.kills[self._process.attempt - 1 :]
        self._is_at_save_point = True
        if kills[:1] == [[session.fit, session.progress.step]] and not self._has_saved:
            self._has_saved = True
            session.saver.save(TIMER)
            session.saver.wait_until_stored()
            session.hold_vote()  # which raises if the save has failed

    def note_step(self) -> None:
        """Trace the step that has just ended. This does not return after the last one."""
        session, process, distributed = self._session, self._process, self._replica.distributed
        step = session.progress.step
        self._step, self._repeat = step, self._repeat + 1 if step == self._step else 0
        training, after = self._training | self._state(), self._variables()
        is_last = distributed.broadcast(self._is_enough()) and not self._has_saved
        if is_last and session.window:
            session.report()
        process.writer.write(
            TracedStep(
                *(session.fit, step, self._repeat, self._epoch),
                *(distributed.rank, distributed.size, process.attempt, self._api()),
                *(training, self._before, after),
                follows_save_point=self._is_at_save_point,
                is_killed=self._has_saved,
                is_last=is_last,
            )
        )
        self._training, self._is_at_save_point = {}, False
        if self._has_saved:
            distributed.allgather(None)  # so that every rank has written the step
            if distributed.rank == distributed.size - 1:
                os.kill(os.getpid(), signal.SIGKILL)
        if is_last:
            _wait_to_be_killed()

    def _is_enough(self) -> bool:
        tracing, process = self._tracing, self._process
        process.steps += 1
        if process.steps == 1:
            process.began = time.monotonic()
        if self._first_epoch is None:
            self._first_epoch = self._epoch
        self._later_steps += self._epoch != self._first_epoch
        if tracing.last == [self._session.fit, self._step, self._repeat]:
            return True
        is_late = time.monotonic() - process.began >= tracing.seconds
        has_crossed = self._later_steps >= _STEPS_INTO_AN_EPOCH
        return process.steps >= tracing.steps and (has_crossed or is_late)

    def _api(self) -> str:
        if self._session.scope.adapter.is_framework:
            return "framework"
        return "trial" if "trial" in self._roots else "loop"

    def _weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the parameters and saved buffers, and the parameters that no model holds."""
        for prefix, model in self._models().items():
            for path, module in unwrapped(model).named_modules(prefix=prefix):
                own = {**module._parameters, **module._buffers}
                for name, tensor in own.items():
                    is_saved = name not in module._non_persistent_buffers_set
                    if tensor is not None and is_saved and not torch.nn.parameter.is_lazy(tensor):
                        yield f"{path}.{name}", tensor
        for index, parameter in enumerate(self._replica.gradients.loose_parameters()):
            yield f"parameter {index} outside the models", parameter

    def _models(self) -> dict[str, torch.nn.Module]:
        models = self._replica.models
        return {f"models[{i}]" if models[1:] else "model": each for i, each in enumerate(models)}

    def _state(self) -> Values:
        weights = dict(self._weights())
        names = {id(tensor): name for name, tensor in weights.items()}
        # A checkpoint need not hold the gradients that an optimizer has used.
        is_pending = self._session.registry.gradients.spent.is_pending
        gradients = ((k, v.grad) for k, v in weights.items() if v.is_leaf and is_pending(v))
        rates, slots, optimizers = {}, {}, self._replica.optimizers
        for index, optimizer in enumerate(optimizers):
            title = type(optimizer).__name__ + f" {index}" * bool(optimizers[1:])
            groups = optimizer.param_groups
            for number, group in enumerate(groups):
                if group.get("lr") is not None:
                    rates[title + f", group {number}" * bool(groups[1:])] = str(float(group["lr"]))
            state = getattr(optimizer, "optim", optimizer).state  # ZeRO's is in its inner one
            for parameter, held in state.items():
                if id(parameter) in names and isinstance(held, dict) and held:
                    ordered = [held[key] for key in sorted(held, key=str)]
                    slots[f"{title} for {names[id(parameter)]}"] = checksum(ordered)
        return {
            Kind.LEARNING_RATE.value: rates,
            Kind.GRADIENT.value: _checksums(gradients),
            Kind.WEIGHT.value: _checksums(iter(weights.items())),
            Kind.OPTIMIZER.value: slots,
        }

    def _variables(self) -> Values:
        replica = self._replica
        roots = {**self._roots, **{k: unwrapped(v) for k, v in self._models().items()}}
        traced = [*(tensor for _, tensor in self._weights()), *replica.optimizers]
        return script_variables(roots, traced, replica.device)


def _checksums(tensors: Iterator[tuple[str, Any]]) -> dict[str, str]:
    return {name: checksum(tensor) for name, tensor in tensors}


def _wait_to_be_killed() -> NoReturn:
    """An exit would run the rest of the script or its command, which may publish the model."""
    while True:
        signal.pause()
