"""Experiment configs become jobs."""

from pathlib import Path

import pytest
from support.cli import write

from paceline.errors import UsageError
from paceline.frontends.compose import compose, revise
from paceline.frontends.determined.entrypoint import TRIAL_RUNNER, parse_entrypoint
from paceline.job.names import dns_safe
from paceline.job.options import Options
from paceline.job.plan import Program
from paceline.job.spec import Job

CONFIG = """\
entrypoint: model_def:Trial
searcher:
  name: single
  metric: loss
  max_length: {batches: 10}
"""
TRIAL = """\
class Trial(PyTorchTrial):
    def train_batch(self): ...
    def evaluate_batch(self): ...
    def build_training_data_loader(self): ...
    def build_validation_data_loader(self): ...
"""
LAUNCHER = "python3 -m determined.launch.torch_distributed"


def job_of(text=CONFIG, trial=TRIAL, **options):
    write("model_def.py", trial)
    return compose(Path(write("c.yaml", text)), Path(), Options(**options)).job


@pytest.mark.parametrize(
    ("entrypoint", "program", "per_slot"),
    [
        ("a.b:C", Program("module", TRIAL_RUNNER, ["a.b:C"]), True),
        (f"{LAUNCHER} --trial a:C", Program("module", TRIAL_RUNNER, ["a:C"]), True),
        (f"{LAUNCHER} python3 t.py --x 'a b'", Program("script", "t.py", ["--x", "a b"]), True),
        (f"{LAUNCHER} --tee 3 -- python -u t.py", Program("script", "t.py"), True),
        (f"{LAUNCHER} -- python -m t", Program("module", "t"), True),
        (f"{LAUNCHER} python t.py -- x", Program("script", "t.py", ["--", "x"]), True),
        ([*LAUNCHER.split(), "python", "t.py", "$x"], Program("script", "t.py", ["$x"]), True),
        (
            f"cd a && {LAUNCHER} python t.py",
            Program("command", "sh", ["-c", "cd a && python t.py"]),
            True,
        ),
        ("python -m determined.launch.horovod python t.py", Program("script", "t.py"), True),
        ("python t.py $X", Program("command", "sh", ["-c", "python t.py $X"]), False),
        ("./run.sh a", Program("command", "./run.sh", ["a"]), False),
    ],
)
def test_entrypoint_forms(entrypoint, program, per_slot):
    parsed = parse_entrypoint(entrypoint)
    assert (parsed.program, parsed.per_slot) == (program, per_slot)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            CONFIG + "max_restart: 1",
            "c.yaml:6: unknown key 'max_restart'. Did you mean 'max_restarts'",
        ),
        (CONFIG + "resources: {slot: 1}", "c.yaml:6: unknown key 'resources.slot'"),
        (CONFIG + "max_restarts: many", "c.yaml:6: max_restarts must be a whole number"),
        (CONFIG + "max_restarts: -1", "c.yaml:6: max_restarts must be greater than or equal to 0"),
        (CONFIG + "checkpoint_policy: al", "c.yaml:6: .* Give 'best', 'all' or 'none'"),
        (CONFIG.replace("batches", "epoch"), "c.yaml:5: .*Did you mean 'epochs'"),
        (CONFIG.replace("single\n  metric: loss", "grid"), "c.yaml:2: .*needs a metric"),
        (
            CONFIG + "checkpoint_storage: {type: shared_fs, host_path: /a, storage_path: ../ab}",
            "c.yaml:6: .*leads outside /a",
        ),
        (
            CONFIG + "checkpoint_storage: {type: s3, bucket: b, prefix: a/../..}",
            "c.yaml:6: .*leads outside",
        ),
        (CONFIG.replace("  max_length: {batches: 10}\n", ""), "needs searcher.max_length"),
        (CONFIG.replace("single", "random"), "c.yaml:2: the searcher random needs max_trials"),
        (
            CONFIG.replace(":Trial", ":Trail"),
            "c.yaml:1: .*has no class Trail. Did you mean 'Trial'",
        ),
        (CONFIG.replace("model_def", "modeldef"), "c.yaml:1: .*Did you mean 'model_def'"),
        (CONFIG + "hyperparameters:\n  lr: {type: doubel}", "c.yaml:7: .*Did you mean 'double'"),
        (CONFIG + "hyperparameters:\n  n: {type: int, minval: 1}", "c.yaml:7: .*needs maxval"),
        ("- a", "c.yaml:1: an experiment config is a mapping"),
        ("# nothing", "c.yaml is empty"),
    ],
)
def test_a_wrong_config_is_told_its_line_and_fix(config, message):
    with pytest.raises(UsageError, match=message):
        job_of(config)


def test_a_trial_that_lacks_a_method_is_refused_before_anything_starts():
    with pytest.raises(
        UsageError, match=r"model_def.py:1: the trial Trial has no train_batch\. Add"
    ):
        job_of(trial=TRIAL.replace("train_batch", "training_step"))
    assert job_of(trial="from base import Base\nclass Trial(Base): ...")


def test_a_wrong_override_is_blamed_on_the_flag():
    with pytest.raises(UsageError, match=r"^--config resources\.slot: unknown key"):
        job_of(config=["resources.slot=1"])


def test_ranges_are_drawn_once_from_the_seed():
    config = CONFIG + (
        "hyperparameters:\n"
        "  lr: {type: log, base: 10, minval: -4, maxval: -2}\n"
        "  net: {depth: {type: int, minval: 2, maxval: 3}, act: {type: categorical, vals: [a]}}\n"
        "  fixed: {type: const, val: {type: x}}\n"
    )
    hparams = job_of(config, seed=1).plan.experiment.hparams
    assert 1e-4 <= hparams["lr"] <= 1e-2
    assert hparams["net"] in ({"depth": 2, "act": "a"}, {"depth": 3, "act": "a"})
    assert hparams["fixed"] == {"type": "x"}
    assert job_of(config, seed=1).plan.experiment.hparams == hparams
    assert job_of(config, seed=2).plan.experiment.hparams != hparams


def test_a_resume_changes_only_what_it_is_told():
    job = job_of(CONFIG + "name: 2024.10\nresources: {slots_per_trial: 4}", nproc=3, max_restarts=9)
    stored = Job.from_json(job.to_json())
    assert (stored, stored.name) == (job, "run-2024-10")
    plan = revise(stored, Options(config=["searcher.max_length.epochs=2"])).job.plan
    assert (plan.nproc, plan.max_restarts, plan.seed, plan.launch) == (3, 9, job.plan.seed, 2)
    assert plan.experiment.config["searcher"]["max_length"] == {"epochs": 2}
    assert revise(stored, Options(config=["resources.slots_per_trial=2"])).job.plan.nproc == 2


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("My_Run.v2", "my-run-v2"),
        ("../é", "e"),
        ("9", "run-9"),
        ("日本", "run"),
        ("a" * 99, "a" * 44),
    ],
)
def test_names_are_made_dns_safe(text, name):
    assert dns_safe(text) == name


def test_a_resume_says_what_a_changed_or_misspelt_hyperparameter_does():
    job = job_of(CONFIG + "hyperparameters: {lr: 0.1}")
    overrides = ["hyperparameters.lr=0.5", "hyperparameters.lrr=1"]
    misspelt, changed = revise(job, Options(config=overrides)).notes
    assert "Did you mean 'lr'?" in misspelt
    assert "new values for lr" in changed


def test_a_size_that_the_batch_cannot_fill_is_refused_before_any_launch():
    job = job_of(CONFIG + "hyperparameters: {global_batch_size: 4}", nodes=2)
    assert (job.scaled(4).plan.min_nodes, job.scaled(1).plan.max_nodes) == (4, 1)
    for too_many in (lambda: job.scaled(5), lambda: revise(job, Options(nproc=3))):
        with pytest.raises(UsageError, match="too few rows"):
            too_many()
