"""A script's own variables and objects come back from a resume without being listed."""

import copy
import itertools
import os
import re
import sys
import threading
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from support import habits, toy
from support.cli import write
from support.habits import HABITS
from support.ranks import results_on_ranks
from support.toy import Points, Toy, bits, network, weights_of
from torch.utils.data import DataLoader

from paceline.pytorch import Batch, Loop
from paceline.store.runs import Store
from paceline.training.checkpoint.tracking import changes
from paceline.training.checkpoint.tracking.scopes import live_names


def checkpoints():
    return {each.step: each.id for each in Store().loose_checkpoints.published()}


def train(habit, step=None, **options):
    loop = Loop(checkpoint_period=Batch(1), latest_checkpoint=step and checkpoints()[step])
    model = loop.wrap_model(network())
    result = habit(loop, model, DataLoader(Points(8), 2), **options)
    return result, bits(weights_of(model))


def stored(step):
    folder = Store().loose_checkpoints.folder / checkpoints()[step]
    return b"".join(path.read_bytes() for path in Path(folder.path).iterdir())


@pytest.mark.parametrize(
    "steps", [(8, 6), pytest.param(range(12, 0, -1), marks=pytest.mark.thorough)], ids=["2", "all"]
)
@pytest.mark.parametrize("name", HABITS)
def test_a_resume_ends_as_an_unbroken_run(name, steps, capsys):
    """Late steps come first, so that each resume is from a checkpoint of the unbroken run."""
    expected = train(HABITS[name])
    assert [step for step in steps if train(HABITS[name], step) != expected] == []
    said = capsys.readouterr().err
    assert ("not exact" in said) == ("is_lost" in name) and "changed since" not in said


@pytest.mark.parametrize("name", ["averages_of_the_weights", "a_new_optimizer_at_the_top"])
def test_a_resumed_run_can_be_resumed_again(name):
    expected = train(HABITS[name])
    assert [train(HABITS[name], step) for step in (5, 6, 8, 10)] == [expected] * 4


SCRIPT = """
    import copy, os, signal, sys, torch
    from paceline.pytorch import Loop

    torch.manual_seed(0)
    loop = Loop()
    model = loop.wrap_model(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rows, step, seen, best = torch.randn(16, 2), 0, [], None
    for epoch in loop.epochs(3):
        for index, chosen in enumerate(loop.batches(torch.randperm(16).split(2))):
            step += 1
            seen += chosen.tolist()
            optimizer.zero_grad()
            (model(rows[chosen]).square().mean() / (step + index)).backward()
            optimizer.step()
            if step == 6 and sys.argv[1:] and loop.distributed.rank and not os.path.exists("sent"):
                open("sent", "w").close()
                os.kill(os.getpid(), signal.SIGTERM)
        best = best or copy.deepcopy(model.state_dict())
    every = sorted(sum(loop.distributed.allgather(seen), []))
    print("result:", seen, best, model.weight.tolist(), every == sorted([*range(16)] * 3))
"""


def test_each_rank_of_a_real_run_gets_its_globals_back_and_one_randperm_is_dealt_out(cli):
    def results(*args):
        output = cli("run", write("t.py", SCRIPT), "--nproc", 2, "--", *args)
        assert ("resuming at step" in output) == bool(args)
        return sorted(re.findall(r"\[rank \d\] result: .*", output)), output.count(" True")

    expected = results()
    assert expected[1] == 2 and results("stop") == expected


def test_a_trials_attributes_and_a_scheduler_that_it_has_not_wrapped_come_back():
    class Counting(Toy):
        def __init__(self, context):
            super().__init__(context)
            self.calls, self.losses = 0, []
            self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 12)

        def loss(self, batch):
            return super().loss(batch) * (1 + self.calls % 3)

        def train_batch(self, batch, epoch_idx, batch_idx):
            self.calls += 1
            self.losses.append((loss := super().train_batch(batch, epoch_idx, batch_idx)).item())
            self.scheduler.step()
            return loss

    unbroken = toy.train(Counting, fit={"checkpoint_period": Batch(7)}, keep=["losses"])
    start = {"latest_checkpoint": unbroken.checkpoints[7]}
    resumed = toy.train(Counting, fit=start, keep=["losses"])
    assert (bits(resumed.weights), resumed.trial) == (bits(unbroken.weights), unbroken.trial)


def test_a_changed_first_value_takes_effect_and_so_does_what_the_top_computes(capsys):
    def script(loop, model, loader, heat, clip):
        used = toy.Witness()
        for epoch in loop.epochs(2):
            limit = clip * (epoch + 1)
            for _ in loop.batches(loader):
                used.append((heat := heat / 2, limit))
        return list(used)

    train(script, heat=64, clip=1)
    assert train(script, 6, heat=64, clip=1)[0] == [(0.5, 2), (0.25, 2)]
    assert "changed" not in capsys.readouterr().err
    assert train(script, 6, heat=8, clip=5)[0] == [(4, 10), (2, 10)]
    said = capsys.readouterr().err
    assert "changed since the checkpoint: heat: 64 -> 8" in said and "have now computed" in said


def test_training_that_ended_inside_an_epoch_goes_on_as_if_it_had_not():
    def script(loop, model, loader, steps):
        def epoch():
            total = 0
            for _ in loop.batches(loader):
                total += loop.step
            return total

        totals = []
        for _ in loop.epochs(steps=steps):
            totals.append(epoch())
        return totals

    assert train(script, steps=6)[0] == train(script, 6, steps=6)[0] == [10, 11]
    assert train(script, 6, steps=8)[0] == [10, 26]


def test_batches_outputs_unchanged_data_and_secrets_are_not_stored(monkeypatch):
    def script(loop, model, loader):
        table, settings = np.ones(2**18), types.SimpleNamespace(api_key=None)
        for _ in loop.epochs(1):
            for batch in loop.batches(loader):
                outputs = model(batch[1]).repeat(2**17, 1)
                settings.api_key = f"hunter{loop.step}xyz0123456789"
                settings.headers = [f"Bearer {os.environ['WANDB_API_KEY']}"]
                (outputs.mean() * table[0]).backward()
            print(outputs.shape)

    monkeypatch.setenv("WANDB_API_KEY", "hunter0123456789abcdef")
    train(script)
    assert len(stored(2)) < 2**17 and b"hunter" not in stored(2)


def test_what_cannot_come_back_is_named_and_its_object_stays_whole(capsys, monkeypatch):
    def script(loop, model, loader):
        buffer = types.SimpleNamespace(rows=np.zeros((2**10, 2**10)), size=0)
        counter, lock, has_lock, step = itertools.count(), None, False, 0
        for epoch in loop.epochs(3):
            if epoch == 0:
                model[0].register_forward_hook(lambda *_: None)
            for _ in loop.batches(loader):
                if not has_lock:
                    lock, has_lock = threading.Lock(), True
                with lock:
                    buffer.rows[buffer.size], buffer.size = next(counter) + 1, buffer.size + 1
                step += 1
        return buffer.size, step

    monkeypatch.setattr(changes, "_MOST_BYTES_BESIDE_MODELS", 2**20)
    train(script)
    assert train(script, 6)[0] == (6, 12)
    (notice,) = re.findall(
        r"not exact if training depends on (.*?)\. Training", capsys.readouterr().err
    )
    assert {"buffer.rows", "lock", "counter", "the hooks of model.0"} <= set(notice.split(", "))


@pytest.mark.parametrize("step", [4, 6])
def test_the_globals_of_a_helper_module_come_back(step, tmp_path, monkeypatch):
    def script(loop, model, loader):
        sys.modules.pop("engine", None)
        epoch = __import__("engine").epoch
        for _ in loop.epochs(3):
            steps = epoch(loop, loader)
        return steps

    source = """
        STEPS = 0
        def epoch(loop, loader):
            global STEPS
            for _ in loop.batches(loader):
                STEPS += 1
            return STEPS
    """
    monkeypatch.syspath_prepend(write(tmp_path / "own/engine.py", source).parent)
    assert train(script)[0] == train(script, step)[0] == 12


def test_objects_that_refuse_to_be_looked_at_do_not_end_training(capsys):
    class Touchy:
        def __getattr__(self, name):
            raise RuntimeError(name)

    def script(loop, model, loader):
        chain, touchy, steps = None, [Touchy()], 0
        for _ in loop.epochs(1):
            for _ in loop.batches(loader):
                for _ in range(2000):
                    chain = [chain]
                touchy.append(Touchy())
                steps += 1
        return steps

    assert train(script)[0] == train(script, 2)[0] == 4
    assert re.search("depends on .*chain", capsys.readouterr().err)


def test_a_buffer_that_an_edit_has_resized_starts_anew_and_what_training_made_is_named(capsys):
    def script(loop, model, loader, size):
        ring, state = types.SimpleNamespace(rows=torch.zeros(size), count=0), {"size": size}
        for _ in loop.epochs(2):
            for _ in loop.batches(loader):
                ring.rows[ring.count], ring.count = 1, ring.count + 1
                state = {**state, "step": loop.step}
        return ring.count, int(ring.rows.sum()), size

    train(script, size=8)
    assert train(script, 6, size=16)[0] == (2, 2, 16)
    said = capsys.readouterr().err
    assert "depends on ring.rows, ring.count." in said and "its arguments: state." in said


@pytest.mark.parametrize("step", [4, 6])
def test_the_flag_that_has_ended_training_does_not_end_a_resume_with_a_higher_limit(step):
    def script(loop, model, loader, limit):
        stopper = types.SimpleNamespace(is_done=False)
        for _ in loop.epochs(4):
            for _ in loop.batches(loader):
                if loop.step == limit:
                    stopper.is_done = True
                    break
            if stopper.is_done:
                break
        return loop.step

    assert train(script, limit=step)[0] == step
    assert train(script, step, limit=14)[0] == 14


def test_a_fork_and_a_rewind_get_no_name_of_a_file_that_is_not_theirs_to_delete(cli):
    script = """
        import os, pathlib, sys, torch
        from paceline.pytorch import Batch, Loop

        loop, previous = Loop(checkpoint_period=Batch(1)), None
        model = loop.wrap_model(torch.nn.Linear(1, 1))
        for epoch in loop.epochs(int(sys.argv[1])):
            list(loop.batches([torch.ones(1)]))
            (path := pathlib.Path(os.environ["PACELINE_OUTPUT"], f"{epoch}.pt")).touch()
            if previous:
                os.remove(previous)
            previous = path
    """

    def files(run):
        return [e.name for e in Path(os.environ["PACELINE_HOME"], "runs", run, "output").iterdir()]

    cli("run", write("t.py", script), "--", 2)
    cli("fork", "t", "--name", "fork", "--", 4)
    assert (files("t"), files("fork")) == (["1.pt"], ["3.pt"])
    cli("resume", "t", "--", 3)
    assert files("t") == ["2.pt"]
    Path(os.environ["PACELINE_HOME"], "runs/t/output/2.pt").unlink()
    cli("resume", "t", "--", 4)
    assert files("t") == ["3.pt"]


def test_a_copy_of_a_secret_comes_back_from_where_the_script_has_it(monkeypatch):
    def script(loop, model, loader):
        args, best = types.SimpleNamespace(api_key="hunter1"), None
        for _ in loop.epochs(2):
            for _ in loop.batches(loader):
                best = best or {"args": dict(vars(args)), "pin": os.environ["DB_PASSWORD"]}
        return best

    monkeypatch.setenv("DB_PASSWORD", "hunter2")
    assert train(script) == train(script, 6) and b"hunter" not in stored(2) + stored(4)


def test_copies_of_a_wrapped_model_come_back_on_two_ranks():
    unbroken = results_on_ranks(2, habits.copying_the_wrapper, None)
    assert results_on_ranks(2, habits.copying_the_wrapper, checkpoints()[6]) == unbroken


def test_what_the_script_drops_is_freed():
    def script(loop, model, loader):
        best, freed = copy.deepcopy(model.state_dict()), toy.Witness()
        first = weakref.ref(best["0.bias"])
        for _ in loop.epochs(2):
            last = weakref.ref(outputs := torch.zeros(1))
            for batch in loop.batches(loader):
                outputs = model(batch[1])
                freed.append(last() is None)
                last = weakref.ref(outputs)
            was_freed, best = first() is None, copy.deepcopy(best)
        return was_freed, all(freed)

    assert train(script)[0] == (True, True)


def test_another_world_size_keeps_counters_and_starts_a_hidden_state_anew():
    before = results_on_ranks(2, habits.carrying_rows, None)
    assert before[0] == (4, [2, 1])
    assert habits.carrying_rows(checkpoints()[1]) == (4, [4, 1])


def test_a_bar_around_the_loader_and_a_set_attribute_work_on_two_ranks_as_on_one():
    assert results_on_ranks(2, habits.with_a_bar) == [habits.with_a_bar()] * 2 == [(4, 0.5)] * 2


@pytest.mark.parametrize(
    ("body", "live"),
    [
        ("x = 1; y = x", ""),
        ("y = x; x = 1", "x"),
        ("x += 1", "x"),
        ("if c: x = 1\n    y = x", "c x"),
        ("for x in c: y = x\n    z = y", "c"),
        ("while c: y = 1\n    z = y", "c y"),
        ("x = 1; y = [x + z for _ in c]", "c z"),
        ("x = 1; y = lambda: x", "x"),
        ("if c: break\n    x = 1\nelse: x = 2\ny = x", "c x"),
    ],
)
@pytest.mark.parametrize("in_a_function", [False, True])
def test_a_variable_is_live_if_it_may_be_read_before_it_is_assigned(body, live, in_a_function):
    def steps():
        frame = sys._getframe(1)
        found.update(live_names(frame.f_code, frame.f_lasti, enters=True))
        yield from ()

    found, source = set(), f"c = x = y = z = 0\nfor _ in steps():\n    {body}"
    if in_a_function:
        source = "def f():\n    {}\nf()".format(source.replace("\n", "\n    "))
    exec(source, {"steps": steps})
    assert found & set("cxyz") == set(live.split())


def test_an_installed_package_with_the_loop_counts_as_the_script(tmp_path, monkeypatch):
    source = Path(habits.__file__).read_text()
    write(tmp_path / "site-packages/installed_training.py", source)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    habit = __import__("installed_training").an_epoch_in_a_function
    assert train(habit) == train(habit, 6)
