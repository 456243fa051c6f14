"""`verify`: train a few steps twice, and once more through kills, in a scratch store."""

import dataclasses
import os
import re
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from paceline.backends.base import Backend
from paceline.backends.table import DEFAULT_BACKEND
from paceline.client.comparison import (
    HASH_ORDER,
    Comparison,
    Outcome,
    Trace,
    Verdict,
    choose_kills,
)
from paceline.client.configure import configure
from paceline.client.locations import PathLike, store_here
from paceline.client.lookup import active_in
from paceline.client.run import Run
from paceline.client.starting import start
from paceline.client.submission import Target, composed, resolved
from paceline.common.console import counted, tell
from paceline.errors import InvalidCall, InvalidValue, RunFailed, store_errors
from paceline.frontends.compose import kind_of
from paceline.job.notification import URL_VARIABLE
from paceline.job.options import Options
from paceline.job.plan import Tracing
from paceline.job.spec import Submission
from paceline.job.status import State
from paceline.search.space import trial_plan
from paceline.store.runs import Store
from paceline.store.traces import TracedStep, TraceReader
from paceline.store.undo import undone

DEFAULT_STEPS, DEFAULT_TIMEOUT = 12, 600.0
_SECONDS_TO_REACH_AN_EPOCH = 5.0
_WARM_UP_SECONDS = 30.0
"""How long a script that imports a trainer may step an optimizer of its own before it uses that."""
_ABOUT_RESUMES = re.compile("not exact|plain script|counts from 0|will differ|never joined")
_HASH_SEED = "PYTHONHASHSEED"
_LINES_SHOWN = 20
_USE_AN_API = (
    "Put its loop under paceline.pytorch.Loop (docs/own-loop.md), or use a trial, Lightning or the "
    "Trainer of Transformers."
)


def verify(
    target: Target,
    context: PathLike | None = None,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    module: bool = False,
    steps: int | None = None,
    ignore: Sequence[str] = (),
    timeout: float = DEFAULT_TIMEOUT,
    **options: Any,
) -> Verdict:
    """Find out whether a killed run of the target equals an undisturbed one.

    It takes what `submit` takes, and runs on this machine. Each run is cut short after `steps`.
    `ignore` names variables and metrics that may differ. If the script fails without a kill, or
    trains no step for `timeout` seconds, this raises RunFailed.
    """
    _check(steps, ignore, timeout, options)
    wanted, folder = resolved(target, module), None if context is None else Path(context)
    if (kind := kind_of(wanted, folder)) == "manifest":
        why = "a manifest's pods run their own commands, and paceline keeps no state of them."
        return Verdict(Outcome.CANNOT_RESUME, why, fix="Give verify the script that they run.")
    if options.get("on") not in (None, DEFAULT_BACKEND):
        tell(f"verify runs on this machine, not on {options['on']}.")
    home = store_here(options.get("store"))
    with store_errors(), tempfile.TemporaryDirectory(prefix="paceline-verify-") as scratch:
        here = {"on": DEFAULT_BACKEND, "store": scratch, "args": args}
        given = {key: value for key, value in options.items() if key not in ("name", "detach")}
        chosen, backend = configure(given | here, kind)
        submission = _harmless(composed(wanted, folder, chosen, args, kwargs, home))
        return _judge(_Runs(backend, submission, chosen, home, timeout), steps, ignore)


def _check(steps: object, ignore: object, timeout: object, options: Mapping[str, Any]) -> None:
    if steps is not None and (type(steps) is not int or steps < 2):
        raise InvalidValue(f"--steps is {steps!r}. Give 2 or more, so that a kill fits between.")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise InvalidValue(f"--timeout is {timeout!r}. Give a number of seconds above 0.")
    if isinstance(ignore, str):
        raise InvalidValue(f"ignore is one string. Give a list, such as ignore=[{ignore!r}].")
    if flag := next((name for name in ("test", "paused") if options.get(name)), None):
        raise InvalidValue(f"verify has to train several steps, so it takes no --{flag}.")


def _judge(runs: "_Runs", steps: int | None, ignore: Sequence[str]) -> Verdict:
    tell("run 1 of 3: undisturbed.")
    extra_seconds = 0.0 if steps else _SECONDS_TO_REACH_AN_EPOCH
    first = runs.undisturbed(Tracing(steps or DEFAULT_STEPS, extra_seconds), hash_seed=1)
    if not first.steps:
        return runs.why_nothing_is_traced(first)
    if not (kills := choose_kills(first)):
        raise InvalidValue(
            f"the script has trained {counted(len(first.chief), 'step')}, with no point between "
            "them at which it can be saved. Let it train longer, or raise --steps."
        )
    # A script that has ended by itself gets room for one more step, which would be a difference.
    count, last = len(first.chief), list(first.chief[-1].key)
    same = Tracing(count, last=last) if first.is_cut_short else Tracing(count + 1)
    tell(f"run 2 of 3: the same {counted(count, 'step')} again.")
    comparison = Comparison(first, runs.undisturbed(same, last_seed := 2), ignore)
    if (verdict := comparison.of_repeat()) is None:
        tell(f"run 3 of 3: with {counted(len(kills), 'kill')}.")
        killing = dataclasses.replace(same, kills=[[each.fit, each.step] for each in kills])
        verdict = comparison.of_resume(runs.train(killing, last_seed := 3), kills)
    if verdict.outcome is Outcome.NOT_REPEATABLE and runs.varies_hashes:
        tell("they differ. Once or twice more, to see whether the order of a set is the cause.")

        def agrees(hash_seed: int) -> bool:
            return Comparison(first, runs.undisturbed(same, hash_seed), ignore).of_repeat() is None

        # What differs only now and then would pass the first check alone.
        if agrees(1) and not agrees(last_seed):
            return dataclasses.replace(verdict, suspects=[], fix=HASH_ORDER)
    return verdict


def _renew(scratch: Store, home: Store) -> None:
    """Leave only staged data and links to the user's datasets and models, for a script to read."""
    root = Path(scratch.folder.path)
    for entry in root.iterdir():
        if entry != Path(scratch.staged("any").path).parent:
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    for catalog in (home.datasets, home.models):
        if (source := Path(catalog.folder.path)).is_dir():
            shutil.copytree(source, root / source.name, copy_function=os.symlink)


def _harmless(submission: Submission) -> Submission:
    """Return one trial of the job, without what would reach beyond the scratch store."""
    job, plan = submission.job, submission.job.plan
    if plan.search:
        plan = dataclasses.replace(trial_plan(plan, 1, 1), trial=None)
        submission = submission.with_notes("this is a search, so its first trial is verified.")
    # Without snapshots, a resume reads the checkpoint's files, as after the loss of a machine.
    plan = dataclasses.replace(plan, snapshots=False, capture=False, final=None)
    source = dataclasses.replace(job.source, env={"WANDB_MODE": "disabled", **job.source.env})
    secrets = {**submission.secret_variables, URL_VARIABLE: ""}  # so that nobody is notified
    submission = submission.with_job(plan=plan, source=source)
    return dataclasses.replace(submission, secret_variables=secrets, detach=False)


class _Runs:
    """Runs one job again and again, each time with the same name, number and folder."""

    def __init__(
        self,
        backend: Backend[Any],
        submission: Submission,
        options: Options,
        home: Store,
        timeout: float,
    ) -> None:
        self._backend, self._submission, self._options = backend, submission, options
        self._home, self._timeout, self._has_own_state = home, timeout, False
        fixed = submission.job.source.env.get(_HASH_SEED, os.environ.get(_HASH_SEED, ""))
        self.varies_hashes = not fixed.isdigit()

    def undisturbed(self, tracing: Tracing, hash_seed: int) -> Trace:
        trace = self.train(tracing, hash_seed)
        if trace.failure:
            raise RunFailed(f"the script has failed without any kill: {trace.failure}")
        return trace

    def train(self, tracing: Tracing, hash_seed: int) -> Trace:
        workdir = self._submission.job.plan.workdir
        if other := active_in(self._home, workdir):
            raise InvalidCall(
                f"the run {other} is active in {workdir}, and verify could overwrite or roll back "
                "the files that it writes. Verify a copy of that folder, or stop the run first."
            )
        with undone(workdir) as variables:
            if self.varies_hashes:
                variables[_HASH_SEED] = str(hash_seed)
            return self._train(tracing, variables)

    def _train(self, tracing: Tracing, variables: Mapping[str, str]) -> Trace:
        submission, source = self._submission, self._submission.job.source
        self._submission = dataclasses.replace(submission, notes=[])  # which are told once
        source = dataclasses.replace(source, env={**source.env, **variables})
        submission = submission.with_job(source=source).with_plan(
            tracing=tracing, max_restarts=len(tracing.kills), restarts_were_asked=False
        )
        _renew(self._backend.local, self._home)
        run = Run(self._backend, start(self._backend, submission, self._options, None))
        try:
            steps, failure = self._follow(run, tracing)
            run.stop(kill=True)
            lines = [line.text for line in run.logs()]
            self._has_own_state = run.files.has_resumable_script()
            if failure:
                failure = "\n    ".join([f"{failure}\n  Its last lines:", *lines[-_LINES_SHOWN:]])
            return Trace(steps, run.metrics(), failure, _notices(lines))
        finally:
            run.remove(force=True)

    def why_nothing_is_traced(self, trace: Trace) -> Verdict:
        notes = [f"The run said: {text}" for text in trace.notices]
        if self._has_own_state:
            why = (
                "no step went through Loop or a trainer. A script that saves its own state, as by "
                "the Core API, may well come back, but paceline cannot check that."
            )
        else:
            why = "paceline keeps no state of this script, so a restart begins again at its top."
        return Verdict(Outcome.CANNOT_RESUME, why, fix=_USE_AN_API, notes=notes)

    def _follow(self, run: Run, tracing: Tracing) -> tuple[list[TracedStep], str | None]:
        """Return the steps and any failure, once the run has ended or may be ended."""
        reader, steps, moved_at = TraceReader(run.files), list[TracedStep](), time.monotonic()
        seen_at, patience = moved_at, _WARM_UP_SECONDS * self._submission.job.plan.imports_trainer
        for status, _ in run.watch():
            ended = [each for each in run.files.attempts.history() if each.end]
            if new := reader.read():
                steps, moved_at = steps + new, time.monotonic()
            last = [each for each in steps if each.is_last]
            if last and len(last) == last[0].ranks:
                break
            killed = {each.attempt for each in steps if each.is_killed}
            for attempt in (each for each in ended if each.start.number not in killed):
                if attempt.end and attempt.end.cause:
                    return steps, attempt.end.cause.message
            if status.state in (State.FAILED, State.SUSPENDED):
                return steps, status.cause.message if status.cause else "it was stopped."
            if reader.has_begun or (status.step or 0) < tracing.steps:
                seen_at = time.monotonic()
            elif time.monotonic() - seen_at >= patience:
                break  # it trains outside any session, where nothing would cut it short
            if time.monotonic() - moved_at > self._timeout:
                return steps, (
                    f"no step went through Loop or a trainer for {self._timeout:g} s. If it uses "
                    "one and is only slow, raise --timeout."
                )
        return steps, None


def _notices(lines: Sequence[str]) -> list[str]:
    """Return what the ranks have said of their resume."""
    ours = (text.partition("paceline: ")[2] for text in lines)
    return list(dict.fromkeys(text for text in ours if _ABOUT_RESUMES.search(text)))
