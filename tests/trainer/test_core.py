"""The Core API, outside a run."""

from pathlib import Path

import pytest
from support.ranks import on_ranks, results_on_ranks
from support.scenarios import store_in_parts
from support.trees import make_tree, tree

from paceline import core
from paceline.errors import CheckpointError, CheckpointNotFound
from paceline.store.runs import Store


def test_files_go_in_and_come_out_checked():
    with core.init(checkpoint_storage={"type": "shared_fs", "host_path": "here"}) as context:
        checkpoints, files = context.checkpoint, {"a": b"1", "sub/b": b"2", "skip": b"3"}
        stored = checkpoints.upload(
            make_tree("src", files), {"n": 1}, selector=lambda n: n != "skip"
        )
        assert checkpoints.get_metadata(stored) == {"n": 1}
        checkpoints.download(stored, "back", selector=lambda name: not name.endswith(".json"))
        assert tree("back") == {"a": b"1", "sub/b": b"2"}
        Path("here", stored, "a").write_bytes(b"?")
        with pytest.raises(CheckpointError, match="checksum"), checkpoints.restore_path(stored):
            pass
        checkpoints.delete(stored)
        with pytest.raises(CheckpointNotFound):
            checkpoints.get_metadata(stored)
        assert (context.info, context.preempt.should_preempt()) == (None, False)


def test_a_block_that_fails_stores_nothing():
    with pytest.raises(ZeroDivisionError), core.init().checkpoint.store_path() as (folder, _):
        (folder / "half").write_text(str(1 / 0))
    assert Store().loose_checkpoints.published() == []


def test_each_rank_adds_its_files_and_a_clash_stores_nothing():
    ((stored, metadata),) = {(i, tuple(m)) for i, m in results_on_ranks(2, store_in_parts, "{}")}
    assert (
        tree(f"{Store().loose_checkpoints.folder}/{stored}").items()
        >= {"0": b"0", "1": b"1"}.items()
    )
    assert metadata == ("rank 0", "rank 1")
    assert all("different files named x" in str(each) for each in on_ranks(2, store_in_parts, "x"))
    assert [each.id for each in Store().loose_checkpoints.published()] == [stored]
