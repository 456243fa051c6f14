"""Runs made from an experiment config."""

import json
import os
from pathlib import Path

import pytest
from support.cli import write

import paceline

CONFIG = """
    name: Line Fit
    entrypoint: model_def:Line
    hyperparameters:
      global_batch_size: 4
      lr: 1e-1
    data: {rows: 20, label_key: plain, hub: {api_key: very-hush, url: "db://u:very-hush@h"}}
    searcher: {name: single, metric: error, max_length: {batches: 12}}
    resources: {slots_per_trial: 2, shm_size: 1G}
    min_validation_period: {batches: 2}
    scheduling_unit: 3
    reproducibility: {experiment_seed: 5}
    environment:
      environment_variables: [GREETING=hello, API_TOKEN=very-hush]
"""
TRIAL = """
    import os, torch
    from determined import pytorch

    class Line(pytorch.PyTorchTrial):
        def __init__(self, context):
            self.context = context
            assert context.get_data_config()["hub"]["api_key"][::-1] == "hsuh-yrev"
            assert len(context.get_data_config()["hub"]["url"]) == 18
            self.model = context.wrap_model(torch.nn.Linear(1, 1))
            self.optimizer = context.wrap_optimizer(
                torch.optim.SGD(self.model.parameters(), context.get_hparam("lr")))
            print("trial", context.get_trial_id(), "seed", torch.initial_seed(),
                  os.environ["GREETING"], len(os.environ["API_TOKEN"]),
                  "lr", context.get_hparam("lr"))

        def build_training_data_loader(self):
            rows = torch.ones(self.context.get_data_config()["rows"], 1)
            return pytorch.DataLoader(rows, self.context.get_per_slot_batch_size())

        build_validation_data_loader = build_training_data_loader

        def train_batch(self, batch, epoch_idx, batch_idx):
            assert self.context._epoch_len == 5
            loss = self.model(batch).square().mean()
            self.context.backward(loss)
            self.context.step_optimizer(self.optimizer)
            return loss

        def evaluate_batch(self, batch):
            return {"error": abs(self.context.current_train_batch() - 3)}
"""
# Walkthrough A: it starts a process group itself, unless it is on a cluster.
SCRIPT = """
    import os, torch, yaml
    import determined as det
    from model_def import Line

    info, distributed, checkpoint = det.get_cluster_info(), None, None
    if info is None:
        torch.distributed.init_process_group("gloo")
        os.environ["USE_TORCH_DISTRIBUTED"] = "true"
        distributed = det.core.DistributedContext.from_torch_distributed()
    else:
        checkpoint = info.latest_checkpoint
    config = yaml.safe_load(open("const.yaml"))
    with det.pytorch.init(
        hparams=config["hyperparameters"], exp_conf=config, distributed=distributed
    ) as context:
        det.pytorch.Trainer(Line(context), context).fit(latest_checkpoint=checkpoint)
"""


def project():
    write("project/model_def.py", TRIAL)
    write("project/train.py", SCRIPT)
    return write("project/const.yaml", CONFIG), "project"


def steps_of(group, name="line-fit"):
    return [report.step for report in paceline.get_run(name).metrics() if report.group == group]


def test_a_class_entrypoint_gets_the_whole_config_and_can_be_resumed_for_longer(cli):
    output = cli("run", *project())
    assert "[rank 1] trial 1 seed 5 hello 9 lr 0.1" in output
    assert output.count("have no effect here: resources.shm_size.") == 1
    assert steps_of("validation") == [2, 4, 6, 8, 10, 12]
    assert steps_of("training") == [2, 3, 4, 6, 8, 9, 10, 12]
    kept = cli.json("checkpoints", "line")
    assert [(each["step"], each["best"]) for each in kept] == [(2, False), (4, True), (12, False)]

    overrides = ("searcher.max_length.epochs=4", "min_checkpoint_period.batches=1")
    assert "hello 9" in cli("resume", "line-fit", *(f"--config={each}" for each in overrides))
    assert [each["step"] for each in cli.json("checkpoints", "line")] == [4, 18, 19, 20]
    files = [path for path in Path(os.environ["PACELINE_HOME"]).rglob("*") if path.is_file()]
    assert not [path for path in files if b"very-hush" in path.read_bytes()]


@pytest.mark.thorough
def test_a_script_entrypoint_gets_the_periods_and_the_runs_hyperparameters(cli):
    command = "python3 -m determined.launch.torch_distributed python3 train.py"
    overrides = (f"entrypoint={command}", "hyperparameters.lr=0.25")
    output = cli("run", *project(), *(f"--config={each}" for each in overrides), "--nodes", 2)
    assert "[rank 1] trial 1 seed 5 hello 9 lr 0.25" in output
    assert steps_of("validation") == [2, 4, 6, 8, 10, 12]


@pytest.mark.thorough
def test_a_shell_entrypoint_in_test_mode_trains_one_batch(cli):
    command = json.dumps("export GREETING=bye && python3 train.py")
    output = cli("run", *project(), "--config", f"entrypoint={command}", "--test")
    assert "seed 5 bye" in output
    assert "names no launcher" in output
    assert (steps_of("training"), steps_of("validation")) == ([1], [1])


def test_a_mistake_found_while_running_is_shown_once_and_not_retried(cli):
    words = project()
    write("project/model_def.py", TRIAL.replace('get_hparam("lr")))', 'get_hparam("lrr")))'))
    output = cli("run", *words, status=1)
    assert (
        output.count("model_def.py:11: there is no hyperparameter 'lrr'. Did you mean 'lr'?") == 1
    )
    assert "Traceback" not in output
    assert cli.json("describe", "line")["restarts"] == 0
