"""Projects as Determined's users write them, and checks that hold on either backend."""

import collections
import json
import re
from pathlib import Path

import paceline
from support.cli import write

# Its error is its hyperparameter, plus a little that shrinks with training.
MODEL_DEF = """
    import os, signal, time, torch
    import determined as det
    from determined import pytorch

    class Trial(pytorch.PyTorchTrial):
        def __init__(self, context):
            self.context, self.x = context, context.get_hparam("x")
            self.data = context.get_experiment_config().get("data") or {}
            if self.x > self.data.get("reject_above", 99):
                raise det.InvalidHP("too large")
            self.model = context.wrap_model(torch.nn.Linear(1, 1))
            self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.1))
            print("built", self.x, "bias", self.model.bias.item())

        def build_training_data_loader(self):
            return pytorch.DataLoader(torch.ones(16, 1), self.context.get_per_slot_batch_size())

        build_validation_data_loader = build_training_data_loader

        def train_batch(self, batch, epoch_idx, batch_idx):
            if self.x == self.data.get("fail_at"):
                raise ZeroDivisionError("bad value")
            if batch_idx == 0:
                print("first bias", self.model.bias.item())
            time.sleep(self.data.get("pause", 0))
            loss = self.model(batch).square().mean()
            self.context.backward(loss)
            self.context.step_optimizer(self.optimizer)
            return loss

        def evaluate_batch(self, batch):
            done = self.context.current_train_batch() + 1
            return {"error": self.x + 0.001 / done, "clock": done * 10}
"""
# As the tutorial has it: a process group of its own only when it is not on a cluster.
TRAIN = """
    import os, sys, torch, yaml
    import ruamel.yaml
    import determined as det
    from model_def import Trial

    variations = {
        "plain": {},
        "periods": {
            "checkpoint_period": det.pytorch.Batch(2),
            "validation_period": det.pytorch.Batch(2),
            "checkpoint_policy": "all",
        },
        "test": {"test_mode": True},
    }
    info, distributed, checkpoint = det.get_cluster_info(), None, None
    if info is not None:
        checkpoint = info.latest_checkpoint
    elif "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        os.environ["USE_TORCH_DISTRIBUTED"] = "true"
        distributed = det.core.DistributedContext.from_torch_distributed()
    config = yaml.safe_load(open("const.yaml"))
    for name, options in variations.items():
        with det.pytorch.init(
            hparams=config["hyperparameters"], exp_conf=config, distributed=distributed
        ) as context:
            trainer = det.pytorch.Trainer(Trial(context), context)
            trainer.fit(max_length=det.pytorch.Epoch(1), latest_checkpoint=checkpoint, **options)
            steps, ranks = context.current_train_batch() + 1, context.distributed.size
            print(name, "ended at", steps, "on", ranks)
"""
RANGE = {"type": "double", "minval": 0, "maxval": 1}


def experiment(searcher=(), x=0.5, **more):
    """The path of its config."""
    write("project/model_def.py", MODEL_DEF)
    write("project/train.py", TRAIN)
    config = {
        "name": "exp",
        "entrypoint": "model_def:Trial",
        "hyperparameters": {"global_batch_size": 4, "x": x},
        "searcher": {
            "name": "single",
            "metric": "error",
            "max_length": {"batches": 16},
            **dict(searcher),
        },
        "reproducibility": {"experiment_seed": 3},
        **more,
    }
    return write("project/const.yaml", json.dumps(config))


def check_variations(output, ranks):
    for name, steps in (("plain", 4), ("periods", 4), ("test", 1)):
        assert f"{name} ended at {steps} on {ranks}" in output
    assert output.count("validation at step 2:") == 1


def check_tutorial(cli, launcher, flags=()):
    entrypoint = f"python3 -m determined.launch.{launcher} python3 train.py"
    config = experiment(entrypoint=entrypoint, resources={"slots_per_trial": 2})
    output = cli("e", "create", config, "project", "-f", *flags)
    assert "Created experiment 1\n" in output
    assert ("runs on DDP" in output) == (launcher == "horovod")
    check_variations(output, ranks=2)


def check_halving(cli, trials):
    """Of a finished search over x with rungs at 1, 4 and 16."""
    described = cli.json("describe", "exp")
    ranking = [trial for trial in described["ranking"] if not trial["is_rejected"]]
    assert (described["state"], described["step"], len(ranking)) == ("Succeeded", trials, trials)
    values = [trial["hparams"]["x"] for trial in ranking]
    assert values == sorted(set(values))
    assert ranking[0]["step"] == 16
    assert {trial["step"] for trial in ranking} <= {1, 4, 16}
    assert sum(trial["step"] for trial in ranking) < trials * 16
    assert described["checkpoint"]["path"] == ranking[0]["checkpoint"]
    return ranking


def starts_of(name="exp"):
    """How often each trial was begun."""
    said = (re.search(r"(\S+) starts:", line.text) for line in paceline.get_run(name).logs())
    return collections.Counter(found[1] for found in said if found)


def ended_trials(name="exp"):
    files = paceline.get_run(name).files.search
    return {files.result(place).read().name for place in files.finished_places()}


def files_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())
