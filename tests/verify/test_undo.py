import pytest

from paceline.errors import PacelineError
from paceline.store.undo import JOURNAL_VARIABLE, Journal, undone


@pytest.fixture
def work(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path / "work"


def test_an_open_file_is_restored_in_place_and_only_the_folders_own_junk_goes(work, tmp_path):
    with (work / "log").open("a", buffering=1) as log:
        print("before", file=log)
        with undone(str(work)) as variables:
            journal = Journal(tmp_path / variables[JOURNAL_VARIABLE])
            journal.note_training()
            for path in (work / "log", work / "log", work / "new", tmp_path / "elsewhere"):
                journal.note(path)
                path.write_text("throwaway")
        print("after", file=log)
    assert (work / "log").read_text() == "before\nafter\n"
    assert not (work / "new").exists() and (tmp_path / "elsewhere").exists()
    assert not journal.folder.exists()


def test_a_copy_that_cannot_be_put_back_is_kept_and_named(work, tmp_path):
    (path := work / "best").write_text("real")

    def replace_by_a_folder():
        with undone(str(work)) as variables:
            Journal(tmp_path / variables[JOURNAL_VARIABLE]).note(path)
            path.unlink()
            path.mkdir()

    with pytest.raises(PacelineError, match=r"could not put back .*best") as error:
        replace_by_a_folder()
    copy = str(error.value).rpartition("Copy it back from ")[2].rstrip(".")
    assert (tmp_path / copy).read_text() == "real"


@pytest.mark.parametrize("name", [".", ".cache/project", "paceline-demo"])
def test_the_working_folder_is_restored_wherever_it_lies(work, tmp_path, name):
    (folder := tmp_path / name).mkdir(parents=True, exist_ok=True)
    (best := folder / "best.pt").write_text("real")
    with undone(str(folder)) as variables:
        journal = Journal(tmp_path / variables[JOURNAL_VARIABLE])
        journal.note_training()
        stay = [folder / ".cache/kernel", tmp_path / "paceline-verify-1/trace"]
        for path in (best, *stay):
            path.parent.mkdir(exist_ok=True)
            journal.note(path)
            path.write_text("throwaway")
    assert best.read_text() == "real" and all(path.exists() for path in stay)
