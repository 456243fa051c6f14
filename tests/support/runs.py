"""Start the trainee, and read what it left."""

import json
import re
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import paceline
from support.cli import wait_for

TRAINEE = Path(__file__).with_name("trainee.py")


def trainee(flags, name="t", **options):
    """The words of a `paceline run`."""
    return [
        "run",
        TRAINEE,
        TRAINEE.parent,
        "--name",
        name,
        "--seed",
        "1",
        *flags.split(),
        "--",
        json.dumps(options),
    ]


def output_of(name="t"):
    return Path(paceline.get_run(name).path, "output")


def wait_for_mishap(marker, name="t"):
    def has_happened():
        try:
            return (output_of(name) / marker).exists()
        except paceline.errors.UsageError:
            return False

    wait_for(has_happened)


def outcome(name="t"):
    """What no fault may change: the weights, the metric history and TensorBoard's values."""
    run = paceline.get_run(name)
    events = EventAccumulator(f"{run.path}/tensorboard", {"scalars": 0}).Reload()
    losses = [(event.step, event.value) for event in events.Scalars("Determined/loss")]
    assert [step for step, _ in losses] == list(range(1, len(losses) + 1))
    history = [(r.group, r.step, r.metrics, r.per_step) for r in run.metrics()]
    return (output_of(name) / "bits").read_text(), history, losses


def snapshot_trainee(name, flags="", **options):
    """The words of a `paceline run`."""
    script = TRAINEE.with_name("snapshot_trainee.py")
    return [
        "run",
        script,
        script.parent,
        "--name",
        name,
        "--seed",
        "1",
        *flags.split(),
        "--",
        json.dumps(options),
    ]


def train_with_snapshots(cli, name, flags="", **options):
    """The run's output, and what no fault may change."""
    return cli(*snapshot_trainee(name, flags, **options)), bits_and_history(name)


def bits_and_history(name):
    bits = [path.read_text() for path in sorted(output_of(name).glob("bits-*"))]
    return bits, [
        (r.group, r.step, r.metrics, r.per_step) for r in paceline.get_run(name).metrics()
    ]


def resumes(output):
    """Each step that the run resumed at, and whether from a snapshot or a checkpoint."""
    found = re.findall(r"resuming at step (\d+) from (?:a )?(\w+)", output)
    return [(int(step), source) for step, source in found]
