"""What tutorials, Kubeflow's SDK and paceline itself do, against our operator."""

import re

import pytest
from kubeflow.training import TrainingClient
from support import faults
from support.cli import ROOT
from support.operated import pods_of, until, until_state
from support.site import CONTEXT, IMAGE

pytestmark = pytest.mark.usefixtures("operator")

EXAMPLES = ROOT / "examples/pytorchjob"


def accuracy_in(log):
    return float(re.findall(r"accuracy ([0-9.]+)", log)[-1])


@pytest.mark.thorough
def test_a_master_and_three_workers_with_kubectl(site):
    file, name = EXAMPLES / "master-and-workers.yaml", "pytorch-mnist-ddp-cpu"
    site.create(
        "ResourceQuota", "hold", spec={"hard": {"services": "0"}}
    )  # keeps the workers waiting
    site.kubectl("wait", "resourcequota/hold", "--for=jsonpath={.status.hard.services}=0")
    site.kubectl("apply", "-f", file)
    assert site.kubectl("get", "pytorchjobs").split()[:4] == ["NAME", "STATE", "AGE", name]
    until(lambda: site.kubectl("get", "pods", "-l", f"job-name={name}").count("Init:0/1") == 3)
    assert list(pods_of(site, name)) == [
        f"{name}-master-0",
        *(f"{name}-worker-{i}" for i in range(3)),
    ]
    site.kubectl("delete", "resourcequota", "hold")

    (master,) = site.names("pods", f"job-name={name},replica-type=master,replica-index=0")
    site.kubectl("wait", f"pod/{master}", "--for=condition=Ready", "--timeout=120s")
    assert accuracy_in(site.kubectl("logs", "-f", master)) > 0.2
    status = until_state(site, name, "Succeeded")
    assert [each["type"] for each in status["conditions"]] == ["Created", "Running", "Succeeded"]
    assert status["replicaStatuses"]["Worker"]["succeeded"] == 3
    assert f"PyTorchJob {name} is successfully completed." in site.kubectl(
        "describe", "pytorchjob", name
    )
    until(lambda: site.kubectl("get", "pods", "-l", f"job-name={name}").count("Completed") == 4)

    site.kubectl("delete", "-f", file)
    until(lambda: not site.items("pytorchjobs,pvc,services") and not pods_of(site, name))


@pytest.mark.thorough
def test_an_elastic_job_under_torchrun_trains(site):
    site.kubectl("apply", "-f", EXAMPLES / "elastic.yaml")
    status = until_state(site, "fashion-elastic", "Succeeded")
    assert status["conditions"][-1]["message"].endswith("/fashion-elastic successfully completed.")
    assert (
        accuracy_in(site.kubectl("logs", "-l", "job-name=fashion-elastic", "-c", "pytorch")) > 0.2
    )


def add_up_ranks():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    print(f"total {total.item()}")
    dist.barrier()


def test_kubeflows_sdk_drives_it(site):
    client = TrainingClient(context=CONTEXT, namespace=site.namespace)
    client.create_job(
        name="sum", train_func=add_up_ranks, num_workers=3, num_procs_per_worker=1, base_image=IMAGE
    )
    assert client.wait_for_job_conditions("sum", polling_interval=1).status.completion_time
    assert client.is_job_created("sum")
    assert client.is_job_succeeded("sum")
    logs, events = client.get_job_logs("sum", verbose=True)
    assert "total 6" in logs["sum-master-0"]
    assert any("Created pod: sum-worker-1" in line for line in events["pytorchjob/sum"])
    assert len(client.get_job_pods("sum")) == 3
    assert client.get_job_pod_names("sum", is_master=True) == ["sum-master-0"]
    site.kubectl(
        "patch", "pytorchjob", "sum", "--type=merge", "-p", '{"spec": {"runPolicy": null}}'
    )
    assert [each.metadata.name for each in client.list_jobs()] == ["sum"]
    client.delete_job("sum")
    until(lambda: not client.get_job_pods("sum"))


@pytest.mark.xdist_group("drains")
@pytest.mark.thorough
def test_paceline_picks_it_up_and_keeps_its_bits_through_every_fault(cli, site, undisturbed):
    assert faults.train_through_faults(cli, site, "--on k8s") == undisturbed()
    assert site.names("jobs") == []
    until_state(site, "fashion-mnist", "Succeeded")
