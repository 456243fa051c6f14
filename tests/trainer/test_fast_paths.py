"""Each fast path gives what the plain way gives, and steps aside where it does not apply."""

import datetime
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import fast_paths
from support.ranks import on_ranks, results_on_ranks
from support.toy import Toy, train
from torch.utils.data import Subset, TensorDataset, default_collate

from paceline import pytorch
from paceline.errors import InvalidCall
from paceline.launch.rank_files import _is_consequence
from paceline.training.data import workers
from paceline.training.data.workers import KeyedLoader, SeededKeys

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")


@on_linux
@pytest.mark.parametrize("ranks", [2, 3])
def test_shared_memory_gives_the_bits_of_the_network(ranks):
    near = results_on_ranks(ranks, fast_paths.gradients)
    far = results_on_ranks(ranks, fast_paths.gradients, nodes=ranks)
    assert [(each.is_shared, other.is_shared) for each, other in zip(near, far, strict=True)] == [
        (True, False)
    ] * ranks
    assert len({each.digest for each in near + far}) == 1


@on_linux
@pytest.mark.parametrize("lack", ["memory", "proc", "host"])
def test_what_one_rank_lacks_sends_all_to_the_network_and_leaks_nothing(lack):
    assert results_on_ranks(3, fast_paths.meet_without, lack) == [(None, 0)] * 3


@on_linux
def test_a_dead_rank_is_noticed_although_its_worker_lives_on():
    error, _ = on_ranks(2, fast_paths.exchange_with_a_rank_that_goes)
    assert _is_consequence(error)


@on_linux
def test_a_silent_rank_is_waited_for_asleep_and_not_for_ever():
    cpu_seconds = results_on_ranks(2, fast_paths.wait_in_vain, datetime.timedelta(seconds=1))[0]
    assert cpu_seconds < 0.2


@on_linux
def test_ranks_that_bring_different_buckets_are_told_so():
    errors = on_ranks(2, fast_paths.average_buckets_of_two_sizes)
    assert isinstance(errors[0], InvalidCall) and "ranks 0 and 1 are out of step" in str(errors[0])


def test_a_wrapped_model_can_be_copied_and_pickled():
    assert results_on_ranks(2, fast_paths.copies_of_a_wrapped_model) == [True, True]


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * each for each in super().__getitem__(index))


IMAGES, LABELS = torch.arange(9 * 12.0).view(9, 3, 2, 2), torch.arange(9)
PLAIN = TensorDataset(IMAGES, LABELS)
DATASETS = {
    "plain": PLAIN,
    "split twice": Subset(Subset(PLAIN, np.arange(8, 0, -1)), [5, 1, 2, 0, 3]),
    "split by a tensor": Subset(PLAIN, torch.arange(8, 0, -1)),
    "channels last": TensorDataset(IMAGES.contiguous(memory_format=torch.channels_last)),
    "subclass": Doubled(IMAGES, LABELS),
}


@pytest.mark.parametrize("keys", [[3, 0, 3], [-1, 2], [np.int64(4)]], ids=str)
@pytest.mark.parametrize("name", DATASETS)
def test_a_batch_fetched_at_once_is_the_batch_fetched_by_rows(name, keys):
    loader = KeyedLoader(pytorch.DataLoader(DATASETS[name]))
    (batch,) = loader.load(iter([SeededKeys(keys, 0, 0)]), 0)
    expected = default_collate([DATASETS[name][key] for key in keys])
    assert type(batch) is type(expected)
    torch.testing.assert_close(batch, expected, rtol=0, atol=0, check_stride=True)


def test_a_tensor_dataset_is_not_read_by_rows_unless_it_has_a_collate_function(monkeypatch):
    assert workers.whole_batch_options(pytorch.DataLoader(PLAIN, collate_fn=list)) == {}
    monkeypatch.delattr(TensorDataset, "__getitem__")
    (batch,) = KeyedLoader(pytorch.DataLoader(PLAIN)).load(iter([SeededKeys([2, 1], 0, 0)]), 0)
    assert batch[1].tolist() == [2, 1]


def test_a_metric_stays_on_its_device_until_the_report():
    reads = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function.__name__ not in ("detach", "clone"):
                reads.append(trials[0].context.current_train_batch())
            return super().__torch_function__(function, types, args, kwargs)

    class Trial(Toy):
        def train_batch(self, batch, epoch_idx, batch_idx):
            trials.append(self)
            return super().train_batch(batch, epoch_idx, batch_idx).as_subclass(Watched)

    trials = []
    train(Trial, fit={"reporting_period": pytorch.Batch(6)})
    assert set(reads) == {5, 11}


FAULTS_OF_A_STEP = """
import resource
from paceline.training.session import keep_freed_memory
keep_freed_memory()
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2**23 for _ in range(8)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.thorough
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc")
def test_a_steps_memory_is_kept_unless_the_user_has_tuned_the_allocator():
    def faults(**variables):
        words = [sys.executable, "-c", FAULTS_OF_A_STEP]
        return int(subprocess.check_output(words, env=os.environ | variables))

    assert faults() < 10 < faults(MALLOC_TRIM_THRESHOLD_="0")
