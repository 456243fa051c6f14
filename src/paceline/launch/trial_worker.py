"""A pod of a search, which runs one trial after another.

The pods that together run one trial at a time form a worker (`lane` in stored records). There is no
driver to lose: workers take trials, and trials compare scores, through the store.
"""

import os
import time
from pathlib import Path

from paceline.common.console import in_full
from paceline.common.records import to_json
from paceline.job import plan as variables
from paceline.job.plan import EXIT_DONE, EXIT_FAILED, EXIT_REPLACE_ME, Plan
from paceline.job.status import Cause
from paceline.launch.launcher import Launcher, NodeState
from paceline.search.halving import Rungs
from paceline.search.ranking import finalize_checkpoints, ranking, standing_of
from paceline.search.space import MOST_DRAWS, trial_name, trial_plan, unused_values
from paceline.store.attempts import End, Outcome, PodId, Start
from paceline.store.metrics import format_value
from paceline.store.runs import RunFolder
from paceline.store.searches import Assignment, TrialResult
from paceline.store.spool import Spool

_POLL_SECONDS = 0.1


class TrialWorker:
    def __init__(self, run: RunFolder, node: NodeState) -> None:
        self._run, self._node, self._plan = run, node, run.plan()
        assert self._plan.search is not None
        self._search = self._plan.search
        self._number, self._index = divmod(node.index, self._plan.nodes)
        ends = (a for a in run.attempts.history() if a.end and a.end.is_final)
        earlier = (a.start.launch for a in ends if a.start.launch < self._plan.launch)
        self._last_ended_launch = max(earlier, default=0)
        """The latest launch that came to its end. A resume after it tries failed trials again."""

    def serve(self) -> int:
        """Run trials until none is left for this worker, and return the pod's exit status."""
        attempt, files = self._open_attempt(), self._run.search
        finished = set(files.finished_places())
        places = [p for p in range(1, self._search.trials + 1) if p not in finished]
        for place in places:
            assignment = files.assignment(self._plan.launch, place)
            if self._node.must_leave:
                return EXIT_REPLACE_ME
            is_ours = assignment.create(
                Assignment(self._number)
            ) or assignment.read() == Assignment(self._number)
            if is_ours and not files.result(place).read():
                self._node.prepare(self._plan)
                if not finished and place > 1 and not self._plan.shipped:
                    self._wait_for_first_step()
                if self._has_given_up(attempt):
                    return EXIT_DONE
                if not self._run_place(place, attempt):
                    return EXIT_REPLACE_ME
                if self._has_given_up(attempt):
                    return EXIT_FAILED
        is_over = len(files.finished_places()) == self._search.trials
        return self._end_search(attempt) if is_over else EXIT_DONE

    def _open_attempt(self) -> int:
        """Record this launch as one attempt, so that a search's status is derived like a run's."""
        attempts, launch = self._run.attempts, self._plan.launch
        history = attempts.history()
        if history and history[-1].start.launch == launch:
            return len(history)
        for result in map(self._run.search.result, self._run.search.finished_places()):
            if (
                (stored := result.read())
                and stored.has_failed
                and stored.launch <= self._last_ended_launch
            ):
                result.folder.delete(result.name)
        if history:
            attempts.files(len(history)).end.create(End(time.time(), Outcome.STOPPED))
        members = [PodId(index, "", "") for index in range(self._plan.nodes)]
        start = Start(len(history) + 1, launch, time.time(), members, self._plan.nproc, "", 0)
        attempts.files(start.number).start.create(start)
        return start.number

    def _wait_for_first_step(self) -> None:
        """Let the first trial go ahead, since local trials often download to the same folder."""
        first = self._run.trial(trial_name(self._run.name, 1))
        is_in_doubt = unused_values(trial_plan(self._plan, 1, 1))
        while not self._node.must_leave and not self._run.search.finished_places():
            if any(a.end and not _has_unused_values(a.end) for a in first.attempts.history()):
                return
            pods = first.presences.read(self._plan.launch, range(self._plan.nodes)).values()
            activity = (pod.vitals for pod in pods if pod.vitals and pod.vitals.step)
            if any(each.has_read_hparams or not is_in_doubt for each in activity):
                return
            time.sleep(_POLL_SECONDS)

    def _has_given_up(self, attempt: int) -> bool:
        end = self._run.attempts.files(attempt).end.read()
        return bool(end and _has_unused_values(end))

    def _run_place(self, place: int, attempt: int) -> bool:
        """Return True once this trial has a final result. A rejected trial is drawn again."""
        for draw in range(1, MOST_DRAWS + 1):
            run = self._run.trial(trial_name(self._run.name, place, draw))
            plan = trial_plan(self._plan, place, draw)
            if not self._is_over(run):
                self._train(run, plan)
            if not self._is_over(run):
                return False
            end = _last_end(run)
            is_rejected = bool(end and end.cause and end.cause.kind == "rejection")
            if not is_rejected or self._search.is_grid or draw == MOST_DRAWS:
                break
            self._say(f"{run.name}: {end and end.cause and end.cause.message}")
        if end and _has_unused_values(end):  # first, so that no other worker takes a trial
            self._run.attempts.files(attempt).end.create(end)
        has_failed = is_rejected or bool(end and end.gave_up)
        if has_failed and not is_rejected:
            Rungs(run, plan).enter_as_failed()
        if self._run.search.result(place).create(TrialResult(run.name, has_failed, plan.launch)):
            print(f"paceline: {run.name} {self._describe_result(run, plan, end)}", flush=True)
        return True

    def _is_over(self, run: RunFolder) -> bool:
        """Return True if the trial has ended, or its user has stopped it."""
        if not run.exists():
            return False
        end, plan = _last_end(run), run.plan()
        if end and end.gave_up:
            return run.attempts.history()[-1].start.launch > self._last_ended_launch
        return bool(end and end.is_final) or plan.suspended

    def _train(self, run: RunFolder, plan: Plan) -> None:
        job = {**self._run.read_job(), "name": run.name, "plan": to_json(plan)}
        if not run.job.create(job) and run.plan().launch != plan.launch:
            run.job.write(job)
        self._say(f"{run.name} starts: {in_full(standing_of(run).hparams) or 'as the config says'}")
        output = spool.files.local(run.output) if (spool := Spool.of(run)) else run.output
        Path(output.path).mkdir(parents=True, exist_ok=True)
        os.environ[variables.OUTPUT_VARIABLE] = output.path
        os.environ[variables.RUN_FOLDER_VARIABLE] = str(run.folder)
        Launcher(run, self._index, self._node).serve()

    def _describe_result(self, run: RunFolder, plan: Plan, end: End | None) -> str:
        if end and end.cause and end.is_final and (end.gave_up or end.cause.kind == "rejection"):
            return f"has failed: {end.cause.message}"
        standing, rung = standing_of(run), Rungs(run, plan).stopped_early_at
        how = f"is stopped at rung {rung}," if rung else "has ended"
        return (
            f"{how} at step {standing.steps}: {self._metric} {format_value(standing.value) or '-'}"
        )

    def _end_search(self, attempt: int) -> int:
        results = [self._run.search.result(p).read() for p in self._run.search.finished_places()]
        end, ended = End(time.time(), Outcome.SUCCEEDED), self._run.attempts.files(attempt).end
        if all(result and result.has_failed for result in results):
            first = _last_end(self._run.trial(results[0].name)) if results[0] else None
            cause = (first and first.cause) or Cause("exit", "no trial has given a result")
            end = End(time.time(), Outcome.FAILED, cause=cause, gave_up="every trial has failed")
        elif not ended.read() and self._index == 0:
            finalize_checkpoints(self._plan, self._run.trials(), self._say)
            best = ranking(self._run)[0]
            if best.value is not None:
                value = f"{self._metric} {format_value(best.value)}"
                self._say(f"the best is {best.run.name}, with {value}: {in_full(best.hparams)}")
            else:
                self._say(f"no trial has reported {self._metric}, so none is ranked as the best.")
        if self._index == 0:
            ended.create(end)
        return EXIT_DONE if end.gave_up is None or self._index else EXIT_FAILED

    @property
    def _metric(self) -> str:
        assert self._plan.experiment is not None
        return str(self._plan.experiment.config["searcher"]["metric"])

    def _say(self, text: str) -> None:
        if self._index == 0:
            print(f"paceline: {text}", flush=True)


def _has_unused_values(end: End) -> bool:
    return bool(end.cause and end.cause.kind == "unused")


def _last_end(run: RunFolder) -> End | None:
    return next((attempt.end for attempt in reversed(run.attempts.history())), None)
