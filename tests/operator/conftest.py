import pytest
from support.fake_kube import FakeKube


@pytest.fixture
def kube(tmp_path):
    with FakeKube(tmp_path) as server:
        yield server
