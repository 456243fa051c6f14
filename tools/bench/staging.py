"""Time `paceline data pull` beside `aws s3 sync`, against a MinIO on this machine."""

import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from botocore.session import Session

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.servers import program, reserved_port

ROUNDS = 5
WORKLOADS = {"large": (1, 2**30), "shards": (16, 2**26), "small": (10_000, 4096)}
KEYS = {"AWS_ACCESS_KEY_ID": "dummy-key-id", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}


def measure(words: list[str], target: Path) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in MB."""
    shutil.rmtree(target, ignore_errors=True)
    os.sync()
    began = time.monotonic()
    process = subprocess.Popen([*words, target], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, words
    return time.monotonic() - began, usage.ru_maxrss * 1024 / 1e6


def compare(aws: str, folder: Path) -> None:
    Session().create_client("s3", "us-east-1").create_bucket(Bucket="bench")
    tools = {
        "paceline": [sys.executable, "-m", "paceline", "data", "pull"],
        "aws": [aws, "s3", "sync", "--quiet"],
    }
    for name, (count, size) in WORKLOADS.items():
        (source := folder / name).mkdir()
        for number in range(count):
            with (source / f"{number:05d}").open("wb") as file:
                file.writelines(os.urandom(min(size, 2**20)) for _ in range(-(-size // 2**20)))
        subprocess.check_call([*tools["aws"], source, url := f"s3://bench/{name}"])
        shutil.rmtree(source)
        rounds = [
            {tool: measure([*words, url], folder / "copy") for tool, words in tools.items()}
            for _ in range(ROUNDS)
        ]
        for tool in tools:
            seconds, memory = zip(*(each[tool] for each in rounds), strict=True)
            print(
                f"{count:>6} x {size:>10} B  {tool:8}  {statistics.median(seconds):5.1f} s "
                f"({min(seconds):.1f} to {max(seconds):.1f})  {max(memory):4.0f} MB",
                flush=True,
            )


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is ended too
    if not (aws := shutil.which("aws")):
        sys.exit("This needs `aws` on the PATH: pip install awscli, in an environment of its own.")
    with tempfile.TemporaryDirectory() as folder, reserved_port() as port:
        server = [
            os.environ["TEST_MINIO"],
            "server",
            "--address",
            f"127.0.0.1:{port}",
            f"{folder}/s3",
        ]
        login = dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), KEYS.values(), strict=True))
        with program(server, port, **login, MINIO_UPDATE="off", MINIO_BROWSER="off") as url:
            os.environ.update(KEYS, AWS_ENDPOINT_URL=url, AWS_EC2_METADATA_DISABLED="true")
            compare(aws, Path(folder))


if __name__ == "__main__":
    main()
