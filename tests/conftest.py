import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

from support.cli import Cli, marked_processes, write  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ.setdefault("TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
    del os.environ[name]
os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
for name in ("PACELINE_PROFILE", "PACELINE_NOTIFY_URL", "PACELINE_SERVE_TOKEN"):
    os.environ.pop(name, None)
os.environ["PYTHONPATH"] = str(Path(__file__).parent)

# Under nohup or in the background these are ignored, which children inherit. A handler they do not.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """Each test has a store and a working folder of its own."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("PACELINE_HOME", str(tmp_path / "store"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture(autouse=True)
def user_profile(tmp_path):
    """Capture would add a second to every run. The tests of serving, and the campaign, keep it."""
    write(tmp_path / "config/paceline/paceline.toml", "[profiles.default]\ncapture = false")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """The real command. The test fails if it leaves a process behind."""
    monkeypatch.setenv("TEST_MARK", str(tmp_path))
    command_line = Cli()
    yield command_line
    try:
        command_line.wait_until_no_process_is_left()
    finally:
        for process in marked_processes():
            process.kill()
