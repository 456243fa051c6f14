"""Runs and models as JSON. The command line and the dashboard show these."""

from typing import TYPE_CHECKING, Any

from paceline.client.performance import read_performance
from paceline.client.run import Run
from paceline.client.trials import trial_status
from paceline.common.records import to_json
from paceline.errors import InvalidCall
from paceline.job.status import RunStatus, describe_state
from paceline.search.objective import Objective
from paceline.search.ranking import Standing, ranking, standing_of
from paceline.store.attempts import Attempt, PodState
from paceline.store.checkpoints import best_first
from paceline.store.metrics import VALIDATION
from paceline.store.runs import Store

if TYPE_CHECKING:
    from paceline.store.curves import Curves  # needs NumPy


def status_json(status: RunStatus) -> dict[str, Any]:
    return {**to_json(status), "goodput": status.goodput}


def run_json(run: Run, status: RunStatus) -> dict[str, Any]:
    files = run.files
    plan, checkpoints = files.plan(), checkpoints_json(run)
    presences = files.presences.read(plan.launch).values() if status.state.is_active else ()
    launchers = {
        each.member.name: {"pid": each.pid, "ranks": each.rank_pids or {}}
        for each in presences
        if each.state is not PodState.GONE
    }
    performance = read_performance(files, status, presences or None)
    return {
        **status_json(status),
        "performance": performance and to_json(performance),
        "path": run.path,
        "target": files.read_job()["source"]["target"],
        "workdir": plan.workdir,
        "seed": None if status.is_manifest else plan.seed,
        "hparams": plan.experiment.hparams if plan.experiment and not plan.search else None,
        "ranking": trials_json(run, status) if plan.search else None,
        "data": [to_json(used) for used in files.search_run().data.of(plan)],
        "launch": plan.launch,
        "max_restarts": plan.max_restarts,
        "hang_timeout": plan.hang_timeout,
        "checkpoint": _chosen(checkpoints, "best" if plan.search else "latest"),
        "pods": [{**to_json(pod), **launchers.get(pod.name, {})} for pod in status.pods]
        or [{"name": name, **facts} for name, facts in launchers.items()],
        "attempts": [_attempt_json(attempt) for attempt in files.attempts.history()],
    }


def checkpoints_json(run: Run) -> list[dict[str, Any]]:
    """List the checkpoints. A search has those of all its trials, of which one is the best."""
    if trials := run.trials():
        best = best_first([each for trial in trials for each in trial.checkpoints()])[:1]
        return [
            {**each, "trial": trial.name, "best": each["id"] in [one.id for one in best]}
            for trial in trials
            for each in checkpoints_json(trial)
        ]
    manifests = run.checkpoints()
    best = best_first(manifests)[:1]
    return [
        {
            **{key: getattr(manifest, key) for key in ("id", "step", "time", "size", "reason")},
            "training": manifest.fit + 1,
            "path": f"{run.path}/checkpoints/{manifest.id}",
            "validation": manifest.validation,
            "machine": manifest.machine,
            "latest": manifest is manifests[-1],
            "best": manifest in best,
        }
        for manifest in manifests
    ]


def best_json(run: Run, curves: "Curves") -> dict[str, Any]:
    """Give the metric that ranks a run, and its best validation, with or without a checkpoint."""
    experiment = run.files.plan().experiment
    objective = Objective.of(experiment.config if experiment else None)
    if not objective.metric:
        objective = Objective.of({"searcher": curves.objective})
    best = objective.best(curves.values(VALIDATION, objective.metric or ""))
    return {"metric": objective.metric, "best": best}


def standings(run: Run) -> list[Standing]:
    """Rank the trials, best first. A single experiment is its own one trial."""
    plan = run.files.plan()
    if plan.experiment is None:
        raise InvalidCall(f"{run.name} was not made from an experiment config, and has no trials.")
    return ranking(run.files) if plan.search else [standing_of(run.files)]


def trials_json(run: Run, status: RunStatus | None = None) -> list[dict[str, Any]]:
    status, experiment = status or run.status(), run.files.plan().experiment
    listed = []
    for each in standings(run):
        plan, saved = each.run.plan(), each.checkpoint
        own = trial_status(each.run, status) if plan.trial and status.trials else status
        listed.append(
            {
                "name": each.run.name,
                "number": each.number,
                "state": own.state,
                "state_text": describe_state(own),
                "step": each.steps,
                "hparams": each.hparams,
                "value": each.value,
                "metric": experiment and experiment.config["searcher"].get("metric"),
                "stopped_at_rung": own.stopped_at_rung,
                "cause": own.cause and own.cause.message,
                "is_rejected": bool(own.cause and own.cause.kind == "rejection"),
                "checkpoint": saved and str(each.run.checkpoints.folder / saved.id),
            }
        )
    return listed


def ranks_json(run: Run, status: RunStatus) -> list[dict[str, Any]]:
    """List the ranks of the latest attempt: where each runs, or how it has ended."""
    files, listed = run.files, []
    for attempt in files.attempts.history()[-1:]:
        start, is_open = attempt.start, attempt.end is None and status.state.is_active
        presences = files.presences.read(start.launch) if is_open else {}
        for member in start.members:
            report = files.attempts.files(start.number).report(member).read()
            ended = {each.rank: each for each in report.ranks} if report else {}
            presence = presences.get(member.index)
            pids = (presence and presence.rank_pids) or {}
            step = presence.vitals.step if presence and presence.vitals else None
            listed += [
                {
                    "rank": rank,
                    "pod": member.name,
                    "pid": pids.get(str(rank)),
                    "step": ended[rank].step if rank in ended else step,
                    "is_running": is_open and report is None,
                    "exit_code": ended[rank].exit_code if rank in ended else None,
                }
                for rank in start.ranks_of(member)
            ]
    return listed


def models_json(store: Store, name: str | None = None) -> list[dict[str, Any]]:
    versions = store.models.versions(name and store.models.find(name).name)
    aliases = {each: store.models.aliases(each) for each in {v.name for v in versions}}
    return [
        {**to_json(v), "aliases": [a for a, n in aliases[v.name].items() if n == v.number]}
        for v in versions
    ]


def _chosen(checkpoints: list[dict[str, Any]], mark: str) -> dict[str, Any] | None:
    return next((each for each in checkpoints if each[mark]), None)


def _attempt_json(attempt: Attempt) -> dict[str, Any]:
    end = to_json(attempt.end) if attempt.end else {}
    cause = end.get("cause") or {}
    return {
        "number": attempt.start.number,
        "launch": attempt.start.launch,
        "ranks": attempt.start.world_size,
        "started": attempt.start.time,
        "ended": end.get("time"),
        "outcome": end["outcome"].value if end else None,
        "step": end.get("step"),
        "cause": cause.get("message"),
        "traceback": cause.get("traceback"),
    }
