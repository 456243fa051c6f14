"""Kubeflow's names, labels and variables."""

from support.manifests import pytorchjob, shell

from paceline.kubeflow.pods import pods


def variables(pod):
    return {entry.name: entry.value for entry in pod.spec.main.env}


def test_a_master_and_its_workers():
    own = shell("true", env=[{"name": "RANK", "value": "mine"}])
    master, _, worker = pods(pytorchjob(container=own, workers=2, nprocPerNode="4"))
    assert (master.name, worker.name) == ("j-master-0", "j-worker-1")
    assert master.labels["training.kubeflow.org/job-role"] == "master"
    assert "training.kubeflow.org/job-role" not in worker.labels
    assert variables(worker) == {
        "PYTHONUNBUFFERED": "1",
        **dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR"), "j-master-0"),
        **dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), "23456"),
        **dict.fromkeys(("RANK", "PET_NODE_RANK"), "2"),
        "WORLD_SIZE": "12",
        "PET_NPROC_PER_NODE": "4",
        "PET_NNODES": "3",
    }


def test_elastic_workers():
    policy = {
        "maxReplicas": 3,
        "nProcPerNode": 2,
        "maxRestarts": 0,
        "standalone": True,
        "rdzvConf": [],
    }
    own = shell("true", ports=[{"name": "pytorchjob-port", "containerPort": 1234}])
    job = pytorchjob(container=own, master=False, restart_policy="ExitCode", elasticPolicy=policy)
    (worker,) = pods(job)
    assert worker.spec.restart_policy == "Never"
    assert variables(worker) == {
        "PYTHONUNBUFFERED": "1",
        "PET_NPROC_PER_NODE": "2",
        "PET_RDZV_ENDPOINT": "j-worker-0:1234",
        "PET_RDZV_BACKEND": "c10d",
        "PET_NNODES": "3:3",
        "PET_MAX_RESTARTS": "0",
        "PET_STANDALONE": "1",
    }
