"""End an attempt once every pod has reported or is lost. Any pod may do it."""

import time

from paceline.launch.peers import Peers
from paceline.launch.verdict import Evidence, announcement, decide
from paceline.search.space import unused_values
from paceline.store.attempts import Member, PodReport, Start, Vitals
from paceline.store.runs import RunFolder


class Referee:
    def __init__(self, run: RunFolder, start: Start, peers: Peers) -> None:
        self._run, self._start, self._peers = run, start, peers
        self._files = run.attempts.files(start.number)

    def has_lost_a_pod(self) -> bool:
        alive = self._peers.alive()
        reports = (self._files.report(m).read() for m in self._start.members if m not in alive)
        return any(report is None or not report.ranks for report in reports)

    def vitals_of_others(self, me: Member) -> list[Vitals]:
        if len(self._start.members) == 1:
            return []
        alive = self._peers.alive()
        others = [alive[member] for member in self._start.members if member in alive.keys() - {me}]
        return [(p.attempt == self._start.number and p.vitals) or Vitals() for p in others]

    def try_to_conclude(self) -> bool:
        """Whether the attempt has ended."""
        if self._files.end.read():
            return True
        reports = self._reports()
        if None in reports:
            return False
        plan, pods = self._run.plan(), [report for report in reports if report]
        has_own_loop = any(rank.has_own_loop for pod in pods for rank in pod.ranks)
        can_resume = self._run.can_resume(plan, has_own_loop)
        evidence = Evidence(
            pods,
            self._files.save_request.read(),
            self._files.kill_request.read(),
            may_restart=can_resume or plan.may_restart_any_script,
            is_retry=plan.restarts_were_asked and not can_resume,
            unused_values=unused_values(plan) if plan.trial else None,
        )
        history = self._run.attempts.history()[: self._start.number - 1]
        earlier = [a.end for a in history if a.end and a.start.launch == self._start.launch]
        max_restarts = plan.max_restarts
        end = decide(evidence, earlier, max_restarts, time.time())
        if self._files.end.create(end) and (text := announcement(end, earlier, max_restarts)):
            print(f"paceline: {text}", flush=True)
        return True

    def _reports(self) -> list[PodReport | None]:
        alive = self._peers.alive()  # first: a pod reports before it goes
        return [
            self._files.report(member).read()
            or (None if member in alive else PodReport([], f"pod {member.name} was lost"))
            for member in self._start.members
        ]
