"""PyTorchJobs for tests."""

from paceline.job.resource import PyTorchJob


def pytorchjob(master=True, workers=1, restart_policy="OnFailure", **spec):
    def replicas(count):
        container = {"name": "pytorch", "image": "image", "command": ["true"]}
        template = {"spec": {"containers": [container]}}
        return {"replicas": count, "restartPolicy": restart_policy, "template": template}

    counts = {"Master": int(master), "Worker": workers}
    specs = {kind: replicas(count) for kind, count in counts.items() if count}
    return PyTorchJob.model_validate(
        {
            "apiVersion": "kubeflow.org/v1",
            "kind": "PyTorchJob",
            "metadata": {"name": "j"},
            "spec": {"pytorchReplicaSpecs": specs, **spec},
        }
    )
