"""The parts of a snapshot: its memory, its copy, its pace and its limits."""

import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import fake_cuda, fast_paths
from support.ranks import results_on_ranks
from support.toy import Toy

from paceline import pytorch
from paceline.common import hardware, shared_files
from paceline.integrations.fit import Fit
from paceline.pytorch import Batch
from paceline.store.runs import Store
from paceline.training.checkpoint import copies, snapshots, state
from paceline.training.checkpoint.portable import freeze
from paceline.training.checkpoint.slots import Layout, Slot
from paceline.training.process_group import any_rank_shares
from paceline.training.stateful import Adapter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="snapshots need memfd")
CPU = torch.device("cpu")


def copied(value):
    layout = Layout()
    frozen = freeze(value, layout.place)
    held = Slot().grow(layout.size, pin=False)
    assert copies.Copy(layout, held, CPU, ()).finish()
    return snapshots.Frozen(frozen, held).views(frozen)


@pytest.fixture
def lent(monkeypatch):
    """This process is its own launcher."""
    lender = shared_files.SnapshotMemory()
    monkeypatch.setenv(shared_files.SNAPSHOTS_VARIABLE, lender.variable_for(0, 1, attempt=1))
    shared_files.borrow_snapshot_memory.cache_clear()
    yield lender
    shared_files.borrow_snapshot_memory.cache_clear()
    lender.release()


def test_tensors_of_every_layout_keep_their_values_and_tied_ones_are_stored_once():
    grid = torch.arange(24.0).view(1, 2, 3, 4)
    tensors = [grid, grid.detach(), grid[..., ::2], grid.permute(0, 2, 3, 1), grid.bfloat16()]
    tensors += [
        torch.ones(1).expand(5),
        torch.zeros(0, 3),
        torch.tensor(True),
        grid.cfloat().conj(),
    ]
    tensors += [torch.ones(2**23), torch.eye(2).to_sparse()]
    back = copied(tensors)
    for before, after in zip(tensors, back, strict=True):
        torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert back[0] is back[1] and back[3].stride() == tensors[3].stride()
    assert back[0].untyped_storage().nbytes() == grid.nbytes


def test_a_slot_reads_as_empty_unless_its_index_is_whole_and_untried():
    slot = Slot(file := shared_files.memory_file("test"))
    assert slot.read_index() is None
    slot.grow(4096, pin=False)
    slot.seal("index")
    slot.grow(2**20, pin=False)
    assert slot.read_index() == "index"
    slot.mark_as_tried(True)
    assert slot.read_index() is None
    for offset in range(20):
        slot.unseal()
        slot.seal("index")
        os.pwrite(file, bytes([os.pread(file, 1, offset)[0] ^ 0x40]), offset)
        assert slot.read_index() is None


def test_memory_is_lent_also_by_a_python_that_is_built_without_memfd(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert shared_files.SnapshotMemory().variable_for(0, 1, 0)
    assert not os.get_inheritable(shared_files.memory_file("test"))


def test_memory_is_lent_to_one_process_of_the_very_rank(lent):
    assert shared_files.borrow_snapshot_memory(1, 2) is None
    assert shared_files.borrow_snapshot_memory(0, 1)
    if (child := os.fork()) == 0:
        os._exit(shared_files.borrow_snapshot_memory(0, 1) is not None)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("cost", "adapter", "interval"),
    [(0.0001, Adapter, 0.2), (0.005, Adapter, 0.5), (0.3, Adapter, 30), (0.3, Fit, 60)],
)
def test_snapshots_keep_to_their_share_of_the_time(lent, monkeypatch, cost, adapter, interval):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(snapshots, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def slow_state():
        clock.now += cost
        return {"weights": torch.ones(3)}

    with pytorch.init() as context:
        paced, waits = snapshots.Snapshots(context._replica), []
        for _ in range(5):
            began = clock.now
            while not paced.is_due(adapter.snapshot_share):
                clock.now += 0.01
            waits.append(clock.now - began)
            paced.take(slow_state, None, is_checkpoint=True).is_valid.result()
        paced.close()
    assert waits[2:] == pytest.approx([interval] * 3, abs=0.02)


class Hooked(pytorch.PyTorchCallback):
    calls = 0

    def on_checkpoint_save_start(self, checkpoint):
        self.calls += 1


def test_a_hook_for_checkpoints_is_called_for_checkpoints_only(lent, monkeypatch):
    monkeypatch.setattr(snapshots, "_SHORTEST_INTERVAL", 0)
    with pytorch.init(hparams={"global_batch_size": 4}) as context:
        trial, hooked = Toy(context), Hooked()
        trial.build_callbacks = lambda: {"hooked": hooked}
        pytorch.Trainer(trial, context).fit(max_length=Batch(10), checkpoint_period=Batch(5))
    assert hooked.calls == 2 and not lent.is_used


def test_a_checkpoint_whose_copy_is_torn_is_taken_again_and_never_written(lent, monkeypatch):
    fake_cuda.install(monkeypatch.setattr)
    monkeypatch.setattr(snapshots, "_SHORTEST_INTERVAL", 0)
    monkeypatch.setattr(Adapter, "snapshot_share", float("inf"))
    may_copy, finish = threading.Event(), copies.Copy.finish
    monkeypatch.setattr(copies.Copy, "finish", lambda copy: may_copy.wait() and finish(copy))
    loop = pytorch.Loop(checkpoint_period=Batch([6]))
    model = loop.wrap_model(torch.nn.Linear(1, 1))
    optimizer, biases = torch.optim.SGD(model.parameters(), 0.1), {}
    for _ in loop.epochs(1, keep=[optimizer]):
        for batch in loop.batches(torch.utils.data.DataLoader(torch.ones(9, 1))):
            if loop.step == 7:
                model.bias.data += 1
            may_copy.set()
            for thread in threading.enumerate():
                if thread.name in ("snapshot", "checkpoint-writer"):
                    thread.join()
            model(batch).sum().backward()
            optimizer.step()
            biases[loop.step] = model.bias.item()
            if loop.step == 6:
                may_copy.clear()
    checkpoints = Store().loose_checkpoints
    saved = {
        each.step: torch.load(Path(checkpoints.folder.path, each.id, "state_dict.pth"))
        for each in checkpoints.published()
    }
    assert {step: each["models_state_dict"][0]["bias"].item() for step, each in saved.items()} == {
        step: biases[step] for step in (7, 9)
    }


def test_where_the_gpu_fails_its_check_copies_block_as_a_whole(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: (_ for _ in ()).throw(RuntimeError("no")))
    assert not copies.can_copy_ahead.__wrapped__(torch.device("cuda"))
    assert "so saves stall it" in capsys.readouterr().err


def test_a_checkpoint_lists_the_gpu_tensors_that_torch_would_leave_on_the_cpu():
    on_cpu = Layout().place(torch.ones(1))
    on_gpu = on_cpu._replace(on_gpu=True)
    shared = {
        "models_state_dict": [{"weight": on_gpu}],
        "optimizers_state_dict": [{"state": {0: {"m": on_gpu}}, "param_groups": [{"lr": on_gpu}]}],
        "callbacks": {"kept": {"states": [{"ema": [on_gpu, on_cpu]}]}},
    }
    assert state.paths_on_gpu(pickle.loads(pickle.dumps(shared))) == [
        "/optimizers_state_dict/0/param_groups/0/lr",
        "/callbacks/kept/states/0/ema/0",
    ]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8192),
        ({"a/b/memory.max": "max", "a/memory.max": "5000"}, 4100),
        ({"memory/memory.limit_in_bytes": "3000"}, 2100),
        ({"memory/a/b/memory.limit_in_bytes": "9223372036854771712"}, 8192),
    ],
)
def test_free_memory_is_the_least_that_the_machine_or_any_cgroup_leaves(tmp_path, files, expected):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/meminfo").write_text("MemTotal: 16 kB\nMemAvailable:   8 kB\n")
    (tmp_path / "proc/self/cgroup").write_text("3:cpu:/x\n2:memory:/a/b\n0::/a/b\n")
    for name, limit in files.items():
        (path := tmp_path / "sys/fs/cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(limit)
        for used in ("memory.current", "memory.usage_in_bytes"):
            path.with_name(used).write_text("1000\n")
        path.with_name("memory.stat").write_text("inactive_file 100\ntotal_inactive_file 100\n")
    assert hardware.available_bytes(tmp_path) == expected


@pytest.mark.parametrize(("names", "is_shared"), [("abc", False), ("aba", True)])
def test_all_ranks_learn_whether_any_share_a_gpu_also_in_a_second_script(names, is_shared):
    store = torch.distributed.HashStore()
    with ThreadPoolExecutor(3) as pool:
        for _ in range(2):
            answers = pool.map(lambda r: any_rank_shares(store, r, 3, names[r]), range(3))
            assert list(answers) == [is_shared] * 3


def test_with_fixed_buckets_a_ring_adds_the_first_step_as_it_adds_later_ones():
    assert not results_on_ranks(3, fast_paths.first_step_equals_later_ones, False)[0]
    for options in ({}, {"static_graph": True}, {"find_unused_parameters": True}):
        assert all(results_on_ranks(3, fast_paths.first_step_equals_later_ones, True, **options))
