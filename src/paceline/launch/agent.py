"""torch's elastic agent: it hosts the ranks' store, meets the other nodes, and numbers the ranks.

The launcher forks the ranks and watches them, since the agent has threads and must not fork.
Starting one means handing it its environment.
"""

import datetime
import functools
import json
import os
import socket
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server import api
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from paceline.store.attempts import Member, Start

_MEETING_SECONDS = 24 * 3600  # the launcher notices a node that never comes


def run_agent(
    start: Start,
    me: Member,
    listener: socket.socket | None,
    gates: list[int],
    variables: dict[str, str],
) -> None:
    """`gates` are pipes on which the ranks wait, by local rank. Runs until it is killed."""
    nodes, node = len(start.members), start.members.index(me)
    # The rendezvous finds this server by its port, and shares it.
    _store = _serve_store(start, listener.detach()) if listener else None
    meeting = StaticTCPRendezvous(
        start.address, start.port, node, nodes, variables["TORCHELASTIC_RUN_ID"], _MEETING_SECONDS
    )
    spec = api.WorkerSpec(
        role="default",
        local_world_size=start.nproc,
        rdzv_handler=meeting,
        entrypoint="rank",
        max_restarts=0,
        monitor_interval=_MEETING_SECONDS,
    )
    _Agent(spec, gates, variables).run()


def _serve_store(start: Start, listening: int) -> object:
    serve = functools.partial(
        dist.TCPStore,  # type: ignore[attr-defined]
        start.address,
        start.port,
        is_master=True,
        timeout=datetime.timedelta(seconds=_MEETING_SECONDS),
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listening,
    )
    try:
        return serve()
    except NotImplementedError:  # in older torch, only the other backend takes a socket
        return serve(use_libuv=False)


class _Agent(api.SimpleElasticAgent):
    def __init__(self, spec: api.WorkerSpec, gates: list[int], variables: dict[str, str]) -> None:
        super().__init__(spec)
        self._gates, self._variables = gates, variables

    def _start_workers(self, worker_group: api.WorkerGroup) -> dict[int, Any]:
        spec = worker_group.spec
        for worker in worker_group.workers:
            variables = {
                **self._variables,
                "RANK": worker.global_rank,
                "WORLD_SIZE": worker.world_size,
                "LOCAL_RANK": worker.local_rank,
                "LOCAL_WORLD_SIZE": spec.local_world_size,
                "GROUP_RANK": worker_group.group_rank,
                "GROUP_WORLD_SIZE": worker_group.group_world_size,
                "ROLE_NAME": spec.role,
                "ROLE_RANK": worker.role_rank,
                "ROLE_WORLD_SIZE": worker.role_world_size,
                "MASTER_ADDR": worker_group.master_addr,
                "MASTER_PORT": worker_group.master_port,
                "TORCHELASTIC_USE_AGENT_STORE": spec.rdzv_handler.use_agent_store,
            }
            line = json.dumps({name: str(value) for name, value in variables.items()}) + "\n"
            os.write(self._gates[worker.local_rank], line.encode())
        return {worker.local_rank: worker.local_rank for worker in worker_group.workers}

    def _monitor_workers(self, worker_group: api.WorkerGroup) -> api.RunResult:
        return api.RunResult(api.WorkerState.HEALTHY)

    def _stop_workers(self, *args: Any, **kwargs: Any) -> None:
        """The launcher does."""

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        """The launcher does."""
