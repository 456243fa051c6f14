"""Determined's experiments on the cluster, with `import determined` left in the files."""

import os
from pathlib import Path

import pytest
from support.cli import wait_for, write
from support.experiments import (
    RANGE,
    check_halving,
    check_tutorial,
    ended_trials,
    experiment,
    starts_of,
)
from support.site import IMAGE, KEY_ID, SECRET_KEY, s3_client, throwaway_only


@pytest.mark.thorough
@pytest.mark.parametrize("launcher", ["torch_distributed", "horovod"])
def test_the_tutorial_spreads_its_slots_over_nodes(launcher, cli, site):
    site.profile(on="k8s")
    check_tutorial(cli, launcher)
    assert len(cli.json("e", "describe", "1")["pods"]) == 2


@throwaway_only
@pytest.mark.thorough
def test_a_config_shapes_its_pods_and_sends_its_checkpoints_to_its_bucket(cli, site, s3):
    site.profile(on="k8s", image=None, helper_image=IMAGE)
    container = {
        "name": "determined-container",
        "env": [{"name": "HUB_TOKEN", "value": "hush-hush"}],
    }
    pod = {
        "kind": "Pod",
        "metadata": {"labels": {"team": "a"}},
        "spec": {"containers": [container]},
    }
    bucket = {"type": "s3", "bucket": "runs", "prefix": "kept", "endpoint_url": "http://s3:9000"}
    config = experiment(
        environment={"image": {"cpu": IMAGE, "cuda": "other"}, "pod_spec": pod},
        resources={"shm_size": "128M", "resource_pool": "p"},
        bind_mounts=[{"host_path": "/etc", "container_path": "host-etc", "read_only": True}],
        checkpoint_storage={**bucket, "access_key": KEY_ID, "secret_key": SECRET_KEY},
    )
    hook = (
        'echo hook $(df -m /dev/shm | awk "END {print \\$2}") $(ls host-etc/passwd) ${#HUB_TOKEN}'
    )
    write("project/startup-hook.sh", hook)
    output = cli("e", "create", config, "-f")
    assert "hook 128 host-etc/passwd 9" in output
    assert "no effect here: resources.resource_pool." in output
    assert len(site.items("pods", "team=a")) == 1
    sent = site.kubectl("get", "jobs", "-o", "json") + cli("e", "config", 1)
    assert ("hush-hush" in sent, SECRET_KEY in sent) == (False, False)
    listed = s3_client(os.environ["AWS_ENDPOINT_URL"]).list_objects_v2(Bucket="runs")["Contents"]
    assert f"kept/{cli.json('e', 'lc', '1')[-1]['id']}/state_dict.pth" in [
        each["Key"] for each in listed
    ]


@pytest.mark.thorough
def test_a_search_goes_on_without_the_laptop_and_past_the_loss_of_its_pods(cli, site, on_a_store):
    searcher = {
        "name": "async_halving",
        "max_trials": 6,
        "num_rungs": 3,
        "max_concurrent_trials": 2,
    }
    cli("e", "create", experiment(searcher, RANGE, data={"pause": 0.3}), *on_a_store.split())
    finished = wait_for(ended_trials, pause=0.5)
    site.kubectl("delete", "pods", "-l", "paceline/run", "--force", "--grace-period=0")
    site.kubectl("wait", "job/exp", "--for=condition=Complete", "--timeout=200s")
    best, *_ = check_halving(cli, trials=6)
    assert [starts_of()[name] for name in finished] == [1] * len(finished)
    assert "validation at step 16" in cli("t", "logs", best["number"])
    assert Path(cli("e", "download", 1).strip(), "state_dict.pth").exists()
