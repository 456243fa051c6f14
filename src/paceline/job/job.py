"""The Job that every front door produces: a PyTorchJob, plus the code that it runs."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from paceline.errors import InvalidValue
from paceline.job.pods import REPLICA_INDEX_LABEL
from paceline.job.reconcile import FREE_PREEMPTION_ANNOTATION
from paceline.job.resource import MAIN_CONTAINER, PyTorchJob
from paceline.masking import SECRETS_VARIABLE
from paceline.plan import POD_ADDRESS_VARIABLE, POD_INDEX_VARIABLE, POD_NAME_VARIABLE, Plan
from paceline.records import from_json, to_json

# The launcher's budget should be what ends a job. This limit is for pods that never get that far.
_POD_FAILURES_BEYOND_BUDGET = 5
_SECONDS_FOR_THE_LAUNCHER_TO_LEAVE = 10


@dataclass(frozen=True)
class Source:
    """What the job was made from."""

    target: str
    code: str
    """The folder that is snapshotted."""
    env: dict[str, str] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)
    """Names of variables whose values are never stored."""
    withheld: list[str] = field(default_factory=list)
    """Files that stay out of the snapshot, because they hold secrets."""


@dataclass(frozen=True)
class Job:
    name: str
    plan: Plan
    source: Source

    def to_json(self) -> dict[str, Any]:
        return {**to_json(self), "pytorchjob": self.resource().to_json()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Job":
        return from_json(cls, data)

    def suspended(self) -> "Job":
        return dataclasses.replace(self, plan=dataclasses.replace(self.plan, suspended=True))

    def scaled(self, nodes: int) -> "Job":
        plan = self.plan
        if not plan.min_nodes <= nodes <= plan.max_nodes:
            bounds = f"{min(max(nodes, 1), plan.min_nodes)}:{max(nodes, plan.max_nodes)}"
            raise InvalidValue(
                f"{self.name} was started for {plan.min_nodes} to {plan.max_nodes} nodes, not "
                f"{nodes}. Stop it, then run `paceline resume {self.name} --nodes {bounds}`."
            )
        return dataclasses.replace(self, plan=dataclasses.replace(plan, nodes=nodes))

    def resource(self) -> PyTorchJob:
        """Workers only, since Kubeflow would count the job a success once a Master exits."""
        plan = self.plan
        own_fields = {
            POD_NAME_VARIABLE: "metadata.name",
            POD_INDEX_VARIABLE: f"metadata.labels['{REPLICA_INDEX_LABEL}']",
            POD_ADDRESS_VARIABLE: "status.podIP",
        }
        values = {**self.source.env, SECRETS_VARIABLE: ",".join(self.source.secrets)}
        container = {
            "name": MAIN_CONTAINER,
            "command": ["python", "-m", "paceline.launch"],
            "env": [
                # Kubernetes would expand $(NAME), and turn $$ into $.
                *({"name": k, "value": v.replace("$", "$$")} for k, v in values.items()),
                *(
                    {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
                    for name, path in own_fields.items()
                ),
            ],
        }
        grace = plan.grace_seconds + _SECONDS_FOR_THE_LAUNCHER_TO_LEAVE
        worker = {
            "replicas": plan.nodes,
            "restartPolicy": "ExitCode",
            "template": {
                "spec": {"containers": [container], "terminationGracePeriodSeconds": grace}
            },
        }
        limit = plan.max_nodes * (plan.max_restarts + _POD_FAILURES_BEYOND_BUDGET)
        return PyTorchJob.model_validate(
            {
                "apiVersion": "kubeflow.org/v1",
                "kind": "PyTorchJob",
                "metadata": {
                    "name": self.name,
                    "annotations": {FREE_PREEMPTION_ANNOTATION: "true"},
                },
                "spec": {
                    "nprocPerNode": str(plan.nproc),
                    "pytorchReplicaSpecs": {"Worker": worker},
                    "runPolicy": {"backoffLimit": limit, "suspend": plan.suspended},
                },
            }
        )
