import uuid

import pytest

from paceline.errors import FormatError
from paceline.store.folder import Folder
from paceline.store.runs import copy_folder


def test_a_copy_holds_what_the_source_holds_and_publishes_last():
    source, target = Folder.at("source"), Folder.at(f"memory://{uuid.uuid4().hex}")
    files = {"job.json": b"new", "checkpoints/a/manifest.json": b"m", "checkpoints/a/x[*]": b"x"}
    for name, data in {**files, "output/.hidden": b"h", ".lock": b""}.items():
        source.write(name, data)
    for name in ("job.json", "checkpoints/pruned/manifest.json", ".own"):
        target.write(name, b"old")
    copy_folder(source, target, leave_alone=(".",))
    held = {name: target.read(name) for name in target.tree()}
    assert held == {**files, "output/.hidden": b"h", ".own": b"old"}
    moments = [target.fs.created(f"{target.path}/{name}") for name in files]
    assert moments == sorted(moments, reverse=True)


def test_a_key_that_climbs_out_of_the_folder_is_refused():
    source = Folder.at(f"memory://{uuid.uuid4().hex}")
    source.write("output/../../escaped", b"")
    with pytest.raises(FormatError, match="outside"):
        copy_folder(source, Folder.at("copy"))
