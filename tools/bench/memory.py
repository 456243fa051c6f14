"""The peak of resident memory of each rank of the language model example, under DDP and FSDP2."""

import contextlib
import os
import re
import tempfile
import time
from pathlib import Path

import paceline

EXAMPLE = Path(__file__).parents[2] / "examples/language_model/train.py"


def peaks(ranks: int, flags: list[str]) -> list[float]:
    """In MB. Registering, which rank 0 does after training, is left out."""
    run = paceline.submit(EXAMPLE, nproc=ranks, args=["--steps", "3", *flags], detach=False)
    seen: dict[int, float] = {}
    while run.status().state.is_active and not os.listdir(f"{run.path}/output"):  # noqa: PTH208
        for pod in run.files.presences.read(1).values():
            for rank, pid in (pod.rank_pids or {}).items():
                with contextlib.suppress(OSError, TypeError):
                    status = Path(f"/proc/{pid}/status").read_text()
                    seen[int(rank)] = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6
        time.sleep(0.05)
    assert run.wait().state == "Succeeded", run.status().cause
    run.remove()
    return [seen[rank] for rank in sorted(seen)]


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        os.environ["PACELINE_HOME"] = home
        for ranks in (2, 4):
            for name, flags in (("DDP", ["--ddp"]), ("FSDP2", [])):
                figures = ", ".join(f"{each:,.0f}" for each in peaks(ranks, flags))
                print(f"{ranks} ranks, {name}: {figures} MB", flush=True)


if __name__ == "__main__":
    main()
