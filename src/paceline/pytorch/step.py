"""One training step: the trial's `train_batch`, and what follows from it."""

import contextlib

from paceline.pytorch.context import CurrentBatch, PyTorchTrialContext
from paceline.pytorch.trial import PyTorchTrial
from paceline.training.batches import batch_to_device
from paceline.training.data.feed import Feed, Step
from paceline.training.metrics import TrainingWindow
from paceline.training.progress import Progress


def train_step(
    trial: PyTorchTrial,
    context: PyTorchTrialContext,
    feed: Feed,
    step: Step,
    progress: Progress,
    window: TrainingWindow,
) -> None:
    replica, index, epoch = context._replica, progress.step, step.before.epoch
    ends_window = (index + 1) % replica.aggregation_frequency == 0
    moves_batches = context.experimental._moves_batches
    batch = batch_to_device(step.batch, context.device) if moves_batches else step.batch
    with (
        replica.weighted(step, ends_window),
        contextlib.nullcontext() if step.rows else replica.reducers.blind(),
    ):
        result = trial.train_batch(batch=batch, epoch_idx=epoch, batch_idx=index)
    window.add(result, replica.batch_weight)
    replica.reducers.saw_rows |= step.rows > 0
    if context._scaler_has_stepped:
        replica.scaler.update()
        context._scaler_has_stepped = False
    if ends_window and context.lr_schedulers:
        size = replica.aggregation_frequency
        epochs = _epochs_to_schedule(feed, step, progress, size)
        for scheduler in context.lr_schedulers:
            scheduler._advance(range(index + 1 - size, index + 1), epochs)
    if ends_window:
        progress.window_epoch = step.after.epoch
    if context._profiler is not None:
        context._profiler.step()
    progress.step, progress.position = index + 1, step.after


def announce(context: PyTorchTrialContext, step: Step, index: int) -> None:
    context._batch = CurrentBatch(index, step.before.epoch, step.opens_epoch, step.closes_epoch)


def announce_resumed(context: PyTorchTrialContext, progress: Progress) -> None:
    """A resume may begin with a validation, which can ask about the latest batch."""
    position, closed_epoch = progress.position, progress.position.steps == 0
    if progress.step:
        epoch = position.epoch - closed_epoch
        context._batch = CurrentBatch(progress.step - 1, epoch, position.steps == 1, closed_epoch)


def _epochs_to_schedule(feed: Feed, step: Step, progress: Progress, window_size: int) -> range:
    """The epochs that end with this step or before the next optimizer step."""
    stop = step.after.epoch
    while window_size > 1:
        steps = feed.steps_until(step.after, stop + 1)
        if steps is None:  # the end of a stream cannot be foreseen, so it is made up for
            return range(progress.window_epoch, step.after.epoch)
        if steps >= window_size:
            break
        stop += 1
    return range(step.before.epoch, stop)
