import os
from pathlib import Path

import pytest

from paceline.common import hardware


@pytest.fixture(autouse=True)
def one_gpu(monkeypatch):
    """Other tests hide the GPUs. These put all their ranks on the first."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ["TEST_GPUS"].split(",")[0])
    if not hardware.has_gpus_here() or not Path("/dev/nvidiactl").exists():
        pytest.skip("it needs an NVIDIA GPU")
