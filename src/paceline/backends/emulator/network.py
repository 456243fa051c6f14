"""Bring a job's hosts, ports and rendezvous to this machine. Nothing is sent anywhere else."""

import re
import socket

from paceline.backends.host.sandbox import LOOPBACK
from paceline.common.addresses import reserve_port
from paceline.kubeflow.pods import Stage, job_port, pod_host_pattern
from paceline.kubeflow.torchrun import flag_pattern

_ADDRESS_VARIABLES = ("MASTER_ADDR", "PET_MASTER_ADDR", "PET_RDZV_ENDPOINT")
_PORT_VARIABLES = ("MASTER_PORT", "PET_MASTER_PORT")
_ADDRESS_FLAG = (
    rf"((?:{flag_pattern('master_addr')}|{flag_pattern('rdzv_endpoint')}|\bMASTER_ADDR=)[\"']?)"
    r"([a-zA-Z0-9][-\w.]*)(?![-\w.$])(?::([0-9]+))?"
)
_PORT_FLAG = rf"((?:{flag_pattern('master_port')}|\bMASTER_PORT=)[\"']?)([0-9]+)\b"
_RENDEZVOUS_PORT = "29400"  # torchrun's, for an endpoint that names none
_LAST_CALL_SECONDS = 5


class Network:
    def __init__(self, stage: Stage, resolves_names: bool) -> None:
        """With `resolves_names`, the pods' names lead to this machine and may stay."""
        job = stage.resource
        domains = (f".{job.metadata.namespace}{end}" for end in ("", ".svc", ".svc.cluster.local"))
        self.hosts = [pod.name + domain for domain in ("", *domains) for pod in stage.pods]
        self._resolves_names = resolves_names
        self._pod_host = rf"{pod_host_pattern(job.metadata.name)}(?::(?P<port>[0-9]+))?"
        self._job_ports = {str(job_port(replica)) for replica in job.replica_specs.values()}
        self._held: dict[str, socket.socket] = {}
        self.has_replaced_etcd = False

    def variable(self, name: str, text: str) -> str:
        if name in _ADDRESS_VARIABLES and text and "$" not in text:
            host, _, port = text.partition(":")
            if name == "PET_RDZV_ENDPOINT":
                port = port or _RENDEZVOUS_PORT
            return self._endpoint(host, port)
        if name in _PORT_VARIABLES and text.isdecimal():
            return self._port(text)
        if name == "PET_RDZV_BACKEND" and text.startswith("etcd"):
            self.has_replaced_etcd = True
            return "c10d"
        return self._port(text) if "PORT" in name and text in self._job_ports else self.text(text)

    def text(self, text: str) -> str:
        text, count = re.subn(rf"({flag_pattern('rdzv_backend')}[\"']?)etcd(-v2)?", r"\1c10d", text)
        self.has_replaced_etcd |= count > 0
        text = re.sub(_ADDRESS_FLAG, lambda m: m[1] + self._endpoint(m[2], m[3]), text)
        text = re.sub(_PORT_FLAG, lambda m: m[1] + self._port(m[2]), text)
        text = re.sub(self._pod_host, lambda m: self._endpoint(m["host"], m["port"]), text)
        own_port = rf"([-_]port[=\s]+|(?:\$\w+|[)}}]|localhost):)({'|'.join(self._job_ports)})\b"
        return re.sub(own_port, lambda m: m[1] + self._port(m[2]), text)

    def rendezvous_settings(self, given: str) -> str:
        """Return them without the 30 s that torchrun would wait for further pods."""
        settings = [] if self.has_replaced_etcd else list(filter(None, given.split(",")))
        return ",".join([f"last_call_timeout={_LAST_CALL_SECONDS}", *settings])

    def release(self) -> None:
        for held in self._held.values():
            held.close()

    def _endpoint(self, host: str, port: str | None) -> str:
        return self._host(host) + (f":{self._port(port)}" if port else "")

    def _host(self, host: str) -> str:
        return host if self._resolves_names and host in self.hosts else LOOPBACK

    def _port(self, wanted: str) -> str:
        if wanted == "0" or wanted in {str(held.getsockname()[1]) for held in self._held.values()}:
            return wanted
        if wanted not in self._held:
            self._held[wanted] = reserve_port(LOOPBACK)
        return str(self._held[wanted].getsockname()[1])
