"""Which files are a project's code."""

from pathlib import Path

import pytest
from support.cli import write

from paceline import errors
from paceline.backends.kubernetes.settings import Settings
from paceline.backends.kubernetes.sizing import with_layout
from paceline.client.code import code_files
from paceline.common.python_code import project_root
from paceline.frontends.compose import compose
from paceline.job.options import Options
from paceline.store import project
from paceline.store.runs import Store


def selected(root=".", leave_out=()):
    root = Path(root).resolve()
    return [
        path.relative_to(root).as_posix() for path in project.select_files(root, leave_out).files
    ]


def test_a_snapshot_honours_both_ignore_files():
    for name in (
        "a.py",
        "a.log",
        "keep.log",
        "data/x",
        "sub/b.py",
        "sub/b.tmp",
        ".env",
        "v/pyvenv.cfg",
    ):
        write(f"code/{name}", "")
    write(".git/HEAD", "")
    write(".gitignore", "*.log\n!keep.log\n")
    write("code/sub/.gitignore", "*.tmp\n")
    Path("code/.detignore").write_bytes(b"\xef\xbb\xbfdata/\r\n")
    assert selected("code") == ["a.py", "keep.log", "sub/.gitignore", "sub/b.py"]


def test_a_withheld_file_takes_its_copies_along_and_no_other_file():
    copies = ["a.yaml", "a.yaml~", ".a.yaml.swp", "#a.yaml#", "Copy of a.yaml"]
    for name in (*copies, "data.yaml", "my_a.yaml"):
        write(name, "")
    assert selected(leave_out=[Path.cwd() / "a.yaml"]) == ["data.yaml", "my_a.yaml"]


def test_a_package_that_was_pulled_into_keeps_only_its_code():
    code = ["data/loading.py", "data/sub/__init__.py"]
    for name in (*code, "data/.paceline-data.json", "data/rows.csv", "data/images/1.png"):
        write(name, "")
    assert selected() == code


def large(name, size=project.LARGEST_FILE + 1):
    with Path(write(name, "")).open("wb") as file:
        file.truncate(size)


def test_files_that_hold_credentials_are_left_out(monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "Zx81" * 4)
    write("set_up.sh", f"export PGPASSWORD={'Zx81' * 4}")
    write("hub", "hf_" + "a" * 34)
    names = "id_rsa server.pem kaggle.json credentials.json secrets.yaml .envrc prod.env .pypirc"
    for name in (*names.split(), ".git-credentials", "secrets.py"):
        write(name, "")
    write("account.json", '{"private_key": "-----BEGIN PRIVATE KEY-----"}')
    Path("wide.yaml").write_text("kind: Secret", "utf-16")
    assert selected() == ["secrets.py"]


def test_bulk_is_left_out_and_the_code_beside_it_stays(monkeypatch):
    monkeypatch.setattr(project, "MOST_DATA_FILES", 20)
    large("model.pt")
    for number in range(30):
        for name in ("images/{}.png", "classes/{}/a.png", "data/{}.csv", "src/assets/{}.txt"):
            write(name.format(number), "")
    code = ["data/prepare.py", "labels.txt", "src/lib/__init__.py", "train.py"]
    for name in code:
        write(name, "")
    assert sorted(selected()) == code
    bulk = {str(path.relative_to(Path.cwd())) for path in project.select_files(Path.cwd()).bulk}
    assert bulk == {"model.pt", "images", "classes", "data", "src/assets"}


def test_the_project_is_marked_or_else_the_working_folder_and_never_home(monkeypatch):
    here, scripts = Path.cwd(), Path(write("repo/scripts/train.py", "")).resolve().parent
    assert project_root(scripts) == here
    write(".git/HEAD", "")
    monkeypatch.setenv("HOME", str(here))
    assert project_root(scripts) == scripts
    write("repo/pyproject.toml", "")
    assert project_root(scripts) == here / "repo"


def sent(script, **options):
    submission = compose(Path(write("scripts/train.py", script)), None, Options(**options))
    job = with_layout(submission, Settings()).job
    return job.plan.shipped, sorted(code_files(job, Store()))


def test_a_cluster_gets_the_whole_project_and_can_import_it(monkeypatch):
    write("src/lib.py", "")
    large("data/unused.npy")
    monkeypatch.setattr("sys.path", ["", str(Path("src").resolve())])
    layout, files = sent("import lib")
    assert files == ["scripts/train.py", "src/lib.py"]
    assert layout.python_path == [f"{layout.code}/src"]


def test_what_a_cluster_job_needs_and_would_lack_is_refused():
    large("data/big.npy")
    write("scripts/keys.py", "")
    write(".gitignore", "keys.py")
    with pytest.raises(errors.UsageError, match=r"imports .*keys\.py, which would not be sent"):
        sent("from keys import KEY")
    for script, args in (("load('data/big.npy')", []), ("", ["--data", "data/big.npy"])):
        with pytest.raises(errors.UsageError, match=r"big\.npy, which is too large"):
            sent(script, args=args)
    assert "data/big.npy" in sent("load('data/big.npy')", include=["data/big.npy"])[1]
