import dataclasses
import hashlib
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support.cli import ROOT
from support.servers import reserved_port, web_server
from support.trees import make_tree, tree

from paceline import data
from paceline.artifacts import sources, transfer
from paceline.artifacts.pulling import Destination, pull
from paceline.artifacts.sources import Entry, FileSource
from paceline.errors import FormatError, NotFound, SourceChanged, Unreachable, UsageError
from paceline.frontends.compose import data_mounts
from paceline.launch.staging import stage
from paceline.store.catalog import INCOMPLETE
from paceline.store.runs import Store

FILES = {"a.txt": b"one", "empty": b"", ".hidden": b"h", "deep/é [*]?/b c.bin": os.urandom(3000)}
CONTENT = os.urandom(4500)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(transfer, "PIECE_BYTES", 1000)
    monkeypatch.setattr(sources, "sleep", lambda _: None)


def test_the_commands_keep_versions(cli):
    source = make_tree("src", FILES)
    assert "d:1: 4 files, 2.9 KiB" in cli("data", "push", "d", source)
    assert "d:1 already has" in cli("data", "push", "d", source)
    make_tree(source, {"a.txt": b"two"})
    assert data.push("d", source).number == 2
    cli("data", "pull", "d:1", "one")
    assert tree("one") == FILES
    assert [each["number"] for each in cli.json("data", "ls")] == [1, 2]
    assert "add --all" in cli("data", "rm", "d", status=2)
    data.rm("d:2")
    assert data.push("d", source).number == 3


def test_a_folder_that_is_named_as_its_dataset_is_pushed_anew():
    for number, content in enumerate((b"one", b"two"), start=1):
        make_tree("d", {"a": content})
        assert data.push("d", "d").number == number


def test_a_push_repairs_the_list_of_files():
    version = data.push("d", make_tree("src", FILES))
    (listing,) = Path(Store().datasets.folder.path).rglob("files.json")
    listing.unlink()
    assert data.push("d", "src") == version
    data.pull("d", "copy")
    assert tree("copy") == FILES


def test_an_unfinished_copy_is_no_source_at_any_depth():
    with pytest.raises(UsageError, match="unfinished copy"):
        data.push("d", make_tree("src", {"a": b"", f"part/{INCOMPLETE}/lock": b""}))


def test_a_digest_can_be_checked_with_sha256sum():
    source = make_tree("src", {"b/c": b"1", "a": b"2"})
    listed = subprocess.check_output("sha256sum a b/c | sha256sum", shell=True, cwd=source)
    assert data.push("d", source).digest == listed.split()[0].decode()


def test_a_pull_mends_its_own_files_and_leaves_others():
    data.push("d", make_tree("v1", FILES))
    data.push("d", make_tree("v2", newer := {"a.txt/now-a-folder": b"x", "deep": b"now a file"}))
    data.pull("d:1", make_tree("out", {"mine": b"keep", "empty": b""}))
    Path("out/a.txt").write_bytes(b"ONE")
    data.pull("d:1", "out")
    assert tree("out") == {**FILES, "mine": b"keep"}
    data.pull("d", "out")
    assert tree("out") == {**newer, "mine": b"keep"}
    data.push("other", make_tree("v3", {"mine": b"lose"}))
    with pytest.raises(UsageError, match="holds a copy of d:2"):
        data.pull("other", "out")
    with pytest.raises(UsageError, match="mine exists"):
        data.pull("other", make_tree("theirs", {"mine": b"keep"}))
    assert tree("theirs") == {"mine": b"keep"}


def test_a_dropped_file_that_was_edited_is_kept():
    data.push("d", make_tree("v1", {"a": b"1", "b": b"1", "c": b"1"}))
    data.pull("d", "out")
    data.push("d", make_tree("v2", {"a": b"1"}))
    data.pull("d", make_tree("out", {"b": b"mine"}))
    assert tree("out") == {"a": b"1", "b": b"mine"}
    with pytest.raises(UsageError, match="destination is a URL"):
        data.pull("d", "s3://bucket/up")


def test_what_a_cut_off_push_has_left_can_be_removed():
    left = make_tree(Store().datasets.content("d", "1-abc").path, {"a": b"1"})
    assert data.rm("d", every=True) == []
    assert not left.exists()


def test_a_copy_in_use_is_not_replaced():
    for content in (b"1", b"2"):
        data.push("d", make_tree("src", {"a": content}))
    data.pull("d:1", "out")
    with Destination(Path("out")).use(), pytest.raises(UsageError, match="a running job reads"):
        data.pull("d:2", "out")
    assert tree("out") == {"a": b"1"}


@pytest.mark.parametrize("damage", [b"0ne", b"on", None])
def test_a_damaged_store_gives_no_copy_until_it_is_pushed_again(damage):
    version = data.push("d", make_tree("src", FILES))
    stored = Path(Store().datasets.content("d", version.folder).path, "a.txt")
    stored.write_bytes(damage) if damage else stored.unlink()
    with pytest.raises(FormatError, match=r"a\.txt"):
        data.pull("d", "out")
    assert os.listdir("out") == [INCOMPLETE]  # noqa: PTH208
    assert data.push("d", "src").number == 1
    data.pull("d", "out")
    assert tree("out") == FILES


class Listed(FileSource):
    label = "listed"

    def __init__(self, *paths):
        self.paths = paths

    def _list(self):
        return (Entry(path, 1, "x") for path in self.paths)

    def read(self, entry, start, end):
        yield b"x"

    def matches_checksum(self, entry, copy):
        return True


@pytest.mark.parametrize("path", ["../x", "a/../../x", "/x", "a//b", "./a", "", "a\0", "ok/x"])
def test_no_listing_writes_outside(path):
    with pytest.raises(UsageError, match="Rename"):
        pull(Listed("ok", path), "in/out")
    assert not list(Path().iterdir())


def test_no_link_in_the_destination_leads_outside():
    make_tree("elsewhere", {"a": b"keep"})
    Path("out").mkdir()
    Path("out/sub").symlink_to("../elsewhere")
    with pytest.raises(UsageError, match="leads out"):
        pull(Listed("sub/b"), "out")
    assert tree("elsewhere") == {"a": b"keep"}


def test_a_kill_while_files_are_moved_in_leaves_the_mark_and_is_made_good(monkeypatch):
    data.push("d", make_tree("src", FILES))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):

        def move_one(self, staged):
            (staged / "a.txt").replace(self.path / "a.txt")
            raise KeyboardInterrupt

        patch.setattr(Destination, "move_in", move_one)
        data.pull("d", "out")
    with pytest.raises(UsageError, match="unfinished copy"):
        data.push("e", "out")
    data.pull("d", "out")
    assert tree("out") == FILES


@pytest.mark.parametrize("has_ranges", [True, False])
def test_http_goes_on_after_broken_connections(has_ranges):
    with web_server({"/f%20g.bin": CONTENT}, has_ranges) as site:
        count = itertools.count()
        site.tamper = lambda body: body[: len(body) // 2] if next(count) < 3 else body
        data.pull(f"{site.url}/f g.bin#sha256={hashlib.sha256(CONTENT).hexdigest()}", "out")
        file = data.files(f"{site.url}/f%20g.bin")[0].open()
        file.seek(-100, os.SEEK_END)
        assert file.read() == CONTENT[-100:]
    assert tree("out") == {"f g.bin": CONTENT}


def test_http_faults_are_named():
    with web_server({"/f": CONTENT}) as site:
        with pytest.raises(FormatError, match="checksum"):
            data.pull(f"{site.url}/f#sha256={'0' * 64}", "a")
        with pytest.raises(NotFound, match="404"):
            data.pull(f"{site.url}/g", "b")
        site.tamper = lambda body: site.files.update({"/f": CONTENT[::-1]}) or body
        with pytest.raises(SourceChanged):
            data.pull(f"{site.url}/f", "c")
    with pytest.raises(Unreachable, match="does not answer"):
        data.pull(f"{site.url}/f", "d")


def test_a_password_is_neither_kept_nor_passed_on(capsys):
    with web_server({"/f": CONTENT}) as far, web_server({"/f": f"{far.url}/f"}) as near:
        url = near.url.replace("//", "//me:hunter2@") + "/f?token=hunter2"
        data.pull(url, "out")
        data.push("d", url)
    assert set(near.logins) == {"Basic bWU6aHVudGVyMg=="}
    assert set(far.logins) == {None}
    kept = [path.read_bytes() for path in Path("..").rglob("*") if path.is_file()]
    assert b"hunter2" not in b"".join([*kept, capsys.readouterr().err.encode()])


@pytest.mark.parametrize(
    ("text", "source", "path"),
    [
        ("d:3:/data/", "d:3", "/data"),
        ("https://h:8443/a.zip:./in", "https://h:8443/a.zip", "in"),
        ("s3://b/k:/data", "s3://b/k", "/data"),
    ],
)
def test_a_wish_is_split_at_its_path(text, source, path):
    assert [(each.source, each.path) for each in data_mounts([text], 1)] == [(source, path)]


@pytest.mark.parametrize(
    "texts",
    [["d"], ["d:3"], ["s3://b/k"], ["d:/"], ["d:./.."], ["d:/a", "e:/a/b"], ["https://u:p@h/f:/a"]],
)
def test_a_wish_that_cannot_work_is_refused(texts):
    with pytest.raises(UsageError):
        data_mounts(texts, 1)


@pytest.mark.parametrize(("has_run", "error"), [(True, Unreachable), (False, UsageError)])
def test_an_outage_is_final_only_before_the_first_attempt(has_run, error):
    shutil.copytree(ROOT / "tests/formats/v1/store", os.environ["PACELINE_HOME"])
    run = Store().run("line")
    if not has_run:
        (run.folder / "attempts").remove()
    with reserved_port() as port, pytest.raises(error, match="could not be staged"):
        wishes = data_mounts([f"http://127.0.0.1:{port}/f:{Path.cwd()}/copy"], 1)
        stage(run, dataclasses.replace(run.plan(), data=wishes))
