"""How a manifest's text is adapted to this machine."""

import re

import pytest
from support.manifests import manifest

from paceline.backends.local.standin.network import Network
from paceline.backends.local.standin.python_env import with_our_python
from paceline.backends.local.standin.volumes import rewrite_paths
from paceline.job.stages import stage_of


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
        ("--rdzv_endpoint=$MASTER_ADDR:23456", "--rdzv_endpoint=$MASTER_ADDR:P"),
        ('[ "$HOSTNAME" = j-master-0 ] logs/j-master-0 --seed 23456', None),
    ],
)
def test_hosts_and_ports_lead_to_this_machine(text, expected):
    network = Network(stage_of(manifest(), suspend=False), resolves_names=False)
    adapted = network.text(text)
    network.release()
    assert re.sub(r"(?!23456)\b\d{5}\b", "P", adapted) == (expected or text)


def test_the_images_python_is_ours():
    text = (
        "/usr/bin/python3.8 a; python3 b; /opt/conda/bin/pip3 c; /opt/python/x.py; lib/bin/python"
    )
    assert with_our_python(text) == "python a; python3 b; pip c; /opt/python/x.py; lib/bin/python"
