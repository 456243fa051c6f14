import pytest
from support.fake_kube import FakeKube
from support.stepped_operator import FakeClock, SteppedOperator


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def kube(tmp_path, clock):
    with FakeKube(tmp_path) as server:
        server.now = clock.time
        yield server


@pytest.fixture
def operator(kube, clock):
    return SteppedOperator(kube, clock)
