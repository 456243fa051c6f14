import os
from pathlib import Path

import pytest

from paceline import gpus


@pytest.fixture(autouse=True)
def one_gpu(monkeypatch):
    """Other tests hide the GPUs. These put all their ranks on the first."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ["TEST_GPUS"].split(",")[0])
    if not gpus.are_usable() or not Path("/dev/nvidiactl").exists():
        pytest.skip("it needs an NVIDIA GPU")
