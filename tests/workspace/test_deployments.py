"""What `serve --on k8s` would send."""

import base64
import io
import json
import zipfile

import pytest
from support.cli import write

from paceline.backends.kubernetes.settings import Settings
from paceline.errors import InvalidValue
from paceline.store.catalog import Version
from paceline.workspace import deployments

ABOUT = {"image": "run:1", "pip": ["timm", "torch==2.13.0"]}


def described(settings=None, given=(), about=ABOUT, options=(), **keywords):
    version = Version("net", 1, "f", "d", 1, 1, 0.0, about)
    keywords = {"name": None, "replicas": None, "env": {}, **keywords}
    chosen = Settings(**settings or {})
    return deployments.described(
        version, "net:production", chosen, given, dict(options), **keywords
    )


def test_a_server_gets_its_runs_image_and_packages_unless_flags_name_others():
    assert described({"image": "profile:1"}).settings.image == "run:1"
    assert described({"image": "flag:1"}, given=["image"]).settings.image == "flag:1"
    assert described().settings.pip == ABOUT["pip"]
    of_a_graph = {**ABOUT, "signature": {"platform": "pytorch_export"}}
    assert described(about=of_a_graph).settings.pip == ["torch==2.13.0"]


def test_kserve_gets_the_same_container_and_no_secret_is_printed(monkeypatch):
    monkeypatch.setenv("PACELINE_SERVE_TOKEN", "dummy-token")
    handler = write("h.py", "LOAD = '$(HOME) é'")
    served = described({"gpus": 1}, options={"handler": handler}, replicas=3, env={"A": "$(B)"})
    files, _, deployment = deployments.rendered(served, "deployment")
    _, service = deployments.rendered(served, "kserve")
    (own,), predictor = (
        deployment["spec"]["template"]["spec"]["containers"],
        service["spec"]["predictor"],
    )
    assert predictor["containers"] == [{**own, "name": "kserve-container"}]
    assert predictor["minReplicas"] == deployment["spec"]["replicas"] == 3
    assert own["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    assert {"name": "A", "value": "$$(B)"} in own["env"]
    content = {name: base64.b64decode(data) for name, data in files["binaryData"].items()}
    assert "dummy-token" not in json.dumps([deployment, service, content["server.json"].decode()])
    packages = {
        name.split("/")[0]
        for name in zipfile.ZipFile(io.BytesIO(content["paceline.zip"])).namelist()
    }
    assert packages == {"paceline", "uvicorn", "h11", "click", "prometheus_client"}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"name": "My Model"}, "Try my-model"),
        ({"replicas": 0}, "--replicas is 0"),
        ({"options": {"max_batch": 0}}, "--max-batch is 0"),
        ({"settings": {"pip": ["requirements.txt"]}, "given": ["pip"]}, "lacks requirements.txt"),
    ],
)
def test_what_cannot_work_is_refused(keywords, message):
    with pytest.raises(InvalidValue, match=message):
        described(**keywords)
