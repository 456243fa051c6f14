"""Unchanged Lightning scripts, held to Lightning without paceline."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import lightning_habits as habits
from support import lightning_scripts as script
from support.frameworks import PREEMPTED, Job, assert_exact
from support.ordinary_data import bits

from paceline import models

WORKERS = {"workers": 2, "seeds_workers": True}
IDIOMS = {
    "usual": ({"plateau": True, "tests": True}, 1),
    "accumulation on three ranks": ({"trainer": {"accumulate_grad_batches": 2}, "width": 64}, 3),
    "workers": (WORKERS | {"trainer": {"val_check_interval": 5}}, 1),
    "persistent workers": (
        {"workers": 2, "persistent": True, "trainer": {"num_sanity_val_steps": 0}},
        1,
    ),
    "persistent workers on two ranks": (WORKERS | {"persistent": True}, 2),
    "a cut epoch": ({"workers": 2, "persistent": True, "trainer": {"limit_train_batches": 7}}, 1),
    "a stream": ({"data": "stream", "trainer": {"max_steps": 27}}, 1),
    "a stream in workers": ({"data": "stream", "workers": 2, "persistent": True}, 1),
    "a sampler that draws as it goes": ({"data": "lazy", "workers": 2}, 1),
    "two loaders": ({"data": "two"}, 1),
    "a loader with a state": ({"data": "stateful", "trainer": {"limit_train_batches": 9}}, 1),
    "reloaded data": (
        {"data": "curriculum", "trainer": {"reload_dataloaders_every_n_epochs": 1}},
        1,
    ),
    "manual optimization": ({"manual": True}, 2),
    "unfreezing": ({"frozen": True, "unfreezes": True, "width": 520}, 1),
    "a teacher": ({"teacher": True, "width": 520}, 1),
    "early stopping": ({"stops": True, "trainer": {"max_epochs": 9, "val_check_interval": 7}}, 1),
    "an exponential average": ({"ema": True}, 1),
    "a progress bar": ({"trainer": {"enable_progress_bar": True, "precision": "bf16-mixed"}}, 1),
}


RARE = ("workers", "a cut epoch", "a stream", "two loaders", "a progress bar", "a teacher")


@pytest.mark.parametrize("idiom", [name for name in IDIOMS if name not in RARE])
def test_preemptions_change_nothing(idiom):
    assert_exact(script, *IDIOMS[idiom], stops=(5, 12, 17))


@pytest.mark.thorough
@pytest.mark.parametrize("idiom", IDIOMS)
def test_a_preemption_at_every_step_changes_nothing(idiom):
    assert_exact(script, *IDIOMS[idiom], stops=range(1, 40))


def test_a_late_resume_loads_only_the_rows_near_its_place(monkeypatch):
    job = Job("t", script, {"trainer": {"max_epochs": 1}})
    job.attempt(stop_at=10)
    load, log = script.Points.__getitem__, Path("loaded").absolute()

    def logged(points, index):
        with log.open("a") as file:
            file.write("x" * bool(points.noise))
        return load(points, index)

    monkeypatch.setattr(script.Points, "__getitem__", logged)
    assert job.attempt().results[0]["step"] == 12
    assert len(log.read_text()) == 3 * 4 + 2


def test_its_own_checkpoints_are_those_of_an_undisturbed_run():
    options = {"folder": "saved", "start": "last"}
    expected = Job("plain", script, options, is_run=False).attempt().results
    job = Job("t", script, options)
    job.attempt(kill_at=14)  # after its own first checkpoint, and before any of the run's
    job.attempt(stop_at=5)
    job.attempt(kill_at=27)
    assert job.attempt().results == expected
    names = [sorted(p.name for p in Path(name, "saved").iterdir()) for name in ("t", "plain")]
    assert names[0] == names[1]


def test_a_given_checkpoint_is_where_the_run_starts_once():
    Job("first", script, {"folder": "saved", "trainer": {"max_epochs": 1}}, is_run=False).attempt()
    options = {"start": str(Path("first/saved/last.ckpt").absolute())}
    job = assert_exact(script, options, 1, stops=(15, 30), allowed="the run has its own state")
    assert job.history()[0][1] == 14


def test_a_finished_fit_is_not_trained_again_unless_it_is_made_longer():
    job = Job("t", script, {"stops": True, "trainer": {"max_epochs": 9}})
    (first,), history = job.attempt().results, job.history()
    assert (job.attempt().results, job.history()) == ([first], history)
    job.options = {"trainer": {"max_epochs": 5}}
    assert (first["step"], job.attempt().results[0]["step"]) == (36, 60)


def test_another_world_size_goes_on_at_the_same_share_of_the_epoch():
    job = Job("t", script, {}, ranks=2)
    assert job.attempt(stop_at=6 + 4).results == [PREEMPTED] * 2
    job.ranks = 1
    assert job.attempt().results[0]["step"] == 10 + 4 + 12


def test_the_best_checkpoint_outlives_the_folder_of_its_pod():
    options = {"tests": True, "folder": "saved", "lr": 0.3}
    (expected,) = Job("plain", script, options, is_run=False).attempt().results
    job = Job("t", script, options)
    job.attempt(stop_at=34)
    shutil.rmtree("t/saved")
    assert job.attempt().results == [expected]
    assert job.history()[-1][:2] == ("test", 36) and "test_mean" in job.history()[-1][2]


MID_STEP = {"accumulate_grad_batches": 2, "val_check_interval": 3, "max_epochs": 2}
FINDS_UNUSED = {"strategy": "ddp_find_unused_parameters_true"}


@pytest.mark.parametrize("options", [{"trainer": MID_STEP}, IDIOMS["a stream in workers"][0]])
def test_the_best_checkpoint_has_the_weights_that_were_validated(options):
    Job("t", script, options | {"folder": "saved", "worsens": True}).attempt()
    (own,) = Path("t/saved").glob("epoch=0*.ckpt")
    models.register("m", "t")
    models.pull("m", "pulled")
    expected = torch.load(own, weights_only=False)["state_dict"]
    torch.testing.assert_close(load_file("pulled/model.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({"trainer": MID_STEP}, 1),
        ({"trainer": MID_STEP, "width": 64}, 3),
        ({"trainer": MID_STEP | FINDS_UNUSED, "branches": True}, 2),
    ],
)
def test_a_restart_from_within_an_accumulation_is_exact(options, ranks):
    options = options | {"worsens": True}
    expected = Job("plain", script, options, ranks, is_run=False).attempt().results
    job = Job("t", script, options, ranks)
    job.attempt(stop_at=2)
    shutil.rmtree(Path(job.run.path, "checkpoints", job.run.checkpoints()[-1].id))
    ending = job.attempt()
    assert ending.results == expected
    assert [each.partition(" from")[0] for each in ending.notices] == ["resuming at step 1"]


@pytest.mark.parametrize("trainer", [{}, {"limit_train_batches": 2}])
def test_a_stream_is_saved_exactly_before_its_persistent_workers_first_batches(trainer):
    options = {"data": "stream", "workers": 6, "persistent": True, "trainer": trainer}
    epoch = trainer.get("limit_train_batches", 10)
    job = assert_exact(script, options, 1, stops=(epoch, 2 * epoch))
    assert {each.step for each in job.run.checkpoints()} == {epoch, 2 * epoch, 3 * epoch}


def test_a_frozen_part_is_stored_once_and_comes_with_the_checkpoint(cli):
    job = Job("t", script, {"frozen": True, "width": 1000, "trainer": {"max_epochs": 1}})
    job.through_stops([3, 6])
    saved = job.run.checkpoints()
    assert len(saved) == 3 and len({each.base for each in saved}) == 1
    assert (
        max(each.size for each in saved) < 10**6 < 4 * 10**6 < _size(Path(job.run.path, "frozen"))
    )
    cli("checkpoint", "download", saved[-1].id, "-o", "copy")
    shutil.rmtree(Path(job.run.path, "frozen"))
    models.register("m", "./copy")
    models.pull("m", "pulled")
    script.L.seed_everything(0, verbose=False)
    module = script.Net(job.options)
    base = bits(module.net[4])
    module.load_state_dict(load_file("pulled/model.safetensors"))
    assert bits(module.net[4]) == base


def test_frozen_weights_that_the_script_no_longer_makes_come_from_the_run(monkeypatch):
    options = {"frozen": True, "width": 1000, "trainer": {"max_epochs": 1}}
    expected = Job("calm", script, options).attempt().results
    job = Job("t", script, options)
    job.attempt(stop_at=3)
    build = script.network

    def other_base(width):
        net = build(width)
        torch.nn.init.zeros_(net[4].weight)
        return net

    monkeypatch.setattr(script, "network", other_base)
    (result,) = job.attempt().results
    assert result["logged"] == expected[0]["logged"]


def test_what_the_adapter_is_not_tested_with_runs_as_a_plain_script(monkeypatch):
    expected = Job("plain", script, {"swa": True}, is_run=False).attempt().results
    job = Job("t", script, {"swa": True})
    ending = job.attempt()
    assert ending.results == expected and not job.run.checkpoints() and job.history()
    assert ["not tested with StochasticWeightAveraging" in each for each in ending.notices] == [
        True
    ]
    monkeypatch.setattr(script.L, "__version__", "3.0.0")
    assert "not 3.0.0, so this runs as a plain script" in Job("new", script, {}).attempt().output


def test_data_that_cannot_be_repeated_is_not_called_exact(monkeypatch):
    job = Job("t", script, {})
    job.attempt(stop_at=3)
    monkeypatch.setattr(script.Points.__init__, "__defaults__", (46, 0.2))
    assert "so this resume is not exact" in job.attempt().notices[1]


def test_state_in_any_attribute_comes_back():
    assert_exact(habits, {"script": "attributes"}, 1, stops=(6, 9))


def test_a_resume_names_the_state_that_it_cannot_restore():
    job = Job("t", habits, {"script": "attributes", "has_closures": True})
    _, notice = job.through_stops([6]).notices
    assert "not exact if training depends on model.scale, model.draws, the hooks of" in notice


def test_a_search_of_the_scripts_own_keeps_its_trainings_and_their_logs_apart():
    expected = Job("plain", habits, {"script": "search"}, is_run=False).attempt().results
    job = Job("t", habits, {"script": "search"})
    job.attempt(kill_at=8 + 6)
    assert job.attempt().results == expected
    job = Job("drops", habits, {"script": "search", "drops_cut_trials": True})
    job.attempt(stop_at=8 + 6)
    (result,) = job.attempt().results
    assert [result[key] for key in ("0", "2")] == [expected[0][key] for key in ("0", "2")]


def test_its_logs_its_config_and_its_best_checkpoint_go_on():
    (expected,) = Job("plain", habits, {"script": "files"}, is_run=False).attempt().results
    job = Job("t", habits, {"script": "files"})
    job.attempt(stop_at=6)
    job.attempt(kill_at=11)
    assert job.attempt().results == job.attempt().results == [expected]
    steps = [step for _, step, values in job.history() if "lr-SGD" in values]
    assert steps == list(range(1, 7))
    assert {name for *_, values in job.history() for name in values} == {
        *("lr-SGD", "loss", "val_loss", "batches", "epochs")
    }


def _size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*"))
