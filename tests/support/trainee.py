"""The toy trial as a script for `paceline run`, with mishaps at chosen steps.

Its argument is JSON: `steps`, `save_every`, options of the toy, and `mishaps`, each a list of
what, rank and step. A mishap happens once, unless it is `always_raise`.
"""

import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from paceline import InvalidHP, pytorch
from paceline.pytorch import Batch
from support.toy import Toy, bits, fill_memory

OUTPUT = Path(os.environ["PACELINE_OUTPUT"])


def first_time(name):
    is_first = not (OUTPUT / name).exists()
    (OUTPUT / name).touch()
    return is_first


def sleep_for_ever():
    time.sleep(3600)


def suffer(what, batch_idx):
    if what in ("raise", "always_raise"):
        raise ZeroDivisionError(f"mishap at batch {batch_idx}")
    if what == "reject":
        raise InvalidHP("lr too high")
    if what == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif what == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif what == "kill_node":
        os.kill(os.getppid(), signal.SIGKILL)
        sleep_for_ever()
    elif what == "sleep":
        sleep_for_ever()
    elif what == "dawdle":
        time.sleep(3)
    elif what == "preempt":
        os.kill(os.getppid(), signal.SIGTERM)
        wait_for_sigterm()
    elif what == "preempt_group":
        # From outside, since loader workers rightly obey a signal that their own rank sends.
        program = f"import os; os.killpg({os.getpgid(0)}, {int(signal.SIGTERM)})"
        subprocess.run([sys.executable, "-S", "-c", program], start_new_session=True)
    elif what == "wait":
        wait_for_sigterm()
    elif what == "fill_memory":
        fill_memory()


def wait_for_sigterm():
    """The Trainer's handler notes the signal."""
    while not signal.getsignal(signal.SIGTERM).__self__.signal:
        time.sleep(0.01)


class SlowSave(pytorch.PyTorchCallback):
    def __init__(self, seconds):
        self.seconds = seconds

    def on_checkpoint_write_end(self, checkpoint_dir):
        if first_time("slow-save"):
            time.sleep(self.seconds)


class Unlucky(Toy):
    def __init__(self, context, mishaps=(), slow_save=0, say_rows=False, **options):
        super().__init__(context, **{"noisy": True, "rows": 60, **options})
        self.mishaps, self.slow_save, self.say_rows = mishaps, slow_save, say_rows

    def build_callbacks(self):
        return {"slow": SlowSave(self.slow_save)} if self.slow_save else {}

    def maybe_suffer(self, moment):
        for what, rank, at in self.mishaps:
            is_now = (rank, at) == (self.context.distributed.rank, moment)
            if is_now and (first_time(f"{what}-{at}") or what == "always_raise"):
                print(f"mishap {what} at {at}")
                suffer(what, at)

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.maybe_suffer(batch_idx)
        if self.say_rows and self.context._replica.has_rows:
            print(f"epoch {epoch_idx} rows {batch[0].tolist()}")
        return super().train_batch(batch, epoch_idx, batch_idx)

    def evaluate_batch(self, batch):
        self.maybe_suffer("validation")
        return super().evaluate_batch(batch)


def main(steps=30, save_every=5, **options):
    with pytorch.init(hparams={"global_batch_size": 12}, aggregation_frequency=2) as context:
        trial = Unlucky(context, **options)
        pytorch.Trainer(trial, context).fit(
            max_length=Batch(steps),
            checkpoint_period=Batch(save_every),
            reporting_period=Batch(4),
            validation_period=Batch(20),
        )
    weights = {name: value.numpy() for name, value in trial.model.state_dict().items()}
    if context.distributed.rank == 0:
        (OUTPUT / "bits").write_text(hashlib.sha256(b"".join(bits(weights).values())).hexdigest())


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
