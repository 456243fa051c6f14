"""How a manifest's text is adapted to this machine."""

import re

import pytest
from support.manifests import manifest

from paceline.backends.emulator.image import with_our_python
from paceline.backends.emulator.network import Network
from paceline.backends.emulator.volumes import rewrite_paths
from paceline.kubeflow.pods import stage_of


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/data", "/D"),
        ("--in=/data/x:/data/sub/y >/data/log", "--in=/D/x:/S/y >/D/log"),
        ("file:///data/x ${A:-/data} '/data'", "file:///D/x ${A:-/D} '/D'"),
        ("/database /data.txt /x/data ./data $HOME/data ${A}/data s3://data http://h/data", None),
    ],
)
def test_only_whole_paths_are_rewritten(text, expected):
    assert rewrite_paths(text, {"/data": "/D", "/data/sub": "/S"}) == (expected or text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("--master_addr=j-master-0 --master_port 1234", "--master_addr=127.0.0.1 --master_port P"),
        (
            "--rdzv-endpoint etcd:2379 --rdzv_backend=etcd-v2",
            "--rdzv-endpoint 127.0.0.1:P --rdzv_backend=c10d",
        ),
        ("tcp://j-master-0.default.svc:23456", "tcp://127.0.0.1:P"),
        ("tcp://j-master-0:1234", "tcp://127.0.0.1:P"),
        ("--rdzv_endpoint=$MASTER_ADDR:23456", "--rdzv_endpoint=$MASTER_ADDR:P"),
        ('[ "$HOSTNAME" = j-master-0 ] logs/j-master-0 --report 23456 seed:23456', None),
    ],
)
def test_hosts_and_ports_lead_to_this_machine(text, expected):
    network = Network(stage_of(manifest(), suspend=False), resolves_names=False)
    adapted = network.text(text)
    network.release()
    assert re.sub(r"(?!23456)\b\d{5}\b", "P", adapted) == (expected or text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "/usr/bin/python3.8 a; A=1 python3.9 b && /opt/conda/bin/pip3 c",
            "python a; A=1 python b && pip c",
        ),
        (
            ". /opt/conda/etc/profile.d/conda.sh; source activate x; python3 a",
            "true; true x; python3 a",
        ),
        ("echo --base python3.8 image=python3.10 /usr/bin/python", None),
        ("/data/env/bin/python a; source /data/env/bin/activate", None),
        ("python -m venv /v && /v/bin/pip install a && . /v/bin/activate", None),
    ],
)
def test_the_images_python_is_ours_and_the_jobs_own_is_not(text, expected):
    assert with_our_python(text, lambda path: path.startswith("/data/"))[0] == (expected or text)
