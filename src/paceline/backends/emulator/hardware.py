"""Fit a job's processes and GPUs to this machine."""

import os
import re

from paceline.common.hardware import gpu_devices
from paceline.kubeflow.pods import Pod, Stage
from paceline.kubeflow.quantity import amount, gpus
from paceline.kubeflow.torchrun import flag_pattern

_COUNTED_BY_TORCHRUN = ("auto", "cpu", "gpu")
_NPROC_FLAG = rf"({flag_pattern('nproc_per_node')}[\"']?)(auto|cpu|gpu|[0-9]+)\b"
_NCCL_BACKEND = re.compile(r"(backend[=\s]+[\"']?)nccl\b", re.IGNORECASE)


class Hardware:
    def __init__(self, stage: Stage, nproc: int | None) -> None:
        """`nproc` is from the command line, and wins over the manifest."""
        self._pods, self._nproc = stage.pods, nproc
        self.gpus_wanted = sum(gpus(pod.spec.main.resources) for pod in stage.pods)
        self._devices = gpu_devices()
        self.lacks_gpus = self.gpus_wanted > len(self._devices)
        self._cores_for_a_pod = max((os.cpu_count() or 1) // len(stage.pods), 1)

    def automatic_count(self, pod: Pod) -> int:
        """Count the pod's GPUs, or else its CPUs, up to its share of this machine."""
        resources = pod.spec.main.resources
        if gpus(resources) and not self.lacks_gpus:
            return gpus(resources)
        return max(min(gpus(resources) or int(amount(resources, "cpu")), self._cores_for_a_pod), 1)

    def variable(self, pod: Pod, name: str, text: str) -> str:
        if name == "PET_NPROC_PER_NODE":
            return self._count(pod, text)
        is_nccl = "BACKEND" in name.upper() and text.lower() == "nccl"
        return "gloo" if is_nccl and self._is_on_cpu else self.text(pod, text)

    def text(self, pod: Pod, text: str) -> str:
        text = re.sub(_NPROC_FLAG, lambda found: found[1] + self._count(pod, found[2]), text)
        return _NCCL_BACKEND.sub(r"\1gloo", text) if self._is_on_cpu else text

    def defaults(self, pod: Pod, processes: str) -> dict[str, str]:
        count = int(processes) if processes.isdecimal() else 1
        return {"OMP_NUM_THREADS": str(max(self._cores_for_a_pod // max(count, 1), 1))}

    def visible_devices(self, pod: Pod) -> dict[str, str]:
        if not self.gpus_wanted:
            return {}
        before = (
            other
            for other in self._pods
            if (other.replica_type, other.index) < (pod.replica_type, pod.index)
        )
        first = sum(gpus(other.spec.main.resources) for other in before)
        own = (
            [] if self.lacks_gpus else self._devices[first : first + gpus(pod.spec.main.resources)]
        )
        return {"CUDA_VISIBLE_DEVICES": ",".join(own)}

    @property
    def _is_on_cpu(self) -> bool:
        return self.lacks_gpus or not self._devices

    def _count(self, pod: Pod, written: str) -> str:
        automatic = self.automatic_count(pod) if written in _COUNTED_BY_TORCHRUN else written
        return str(self._nproc or automatic)
