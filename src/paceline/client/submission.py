"""`submit`: from a target and options to a run that has started."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.backends.host.backend import LocalBackend
from paceline.client.lookup import PathLike, is_remote, local_store
from paceline.client.run import Run
from paceline.errors import InvalidValue, store_errors
from paceline.job.names import dns_safe
from paceline.job.options import Options

if TYPE_CHECKING:
    from paceline.job.spec import Submission

Target = PathLike | Sequence[str] | Callable[..., object]


def submit(
    target: Target,
    context: PathLike | None = None,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    module: bool = False,
    name: str | None = None,
    nproc: int | str | None = None,
    nodes: int | str | None = None,
    max_restarts: int | None = None,
    seed: int | None = None,
    test: bool = False,
    config: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    secrets: Sequence[str] = (),
    mounts: Sequence[str] = (),
    entrypoint: str | None = None,
    hang_timeout: float | None = None,
    keep_checkpoints: int | None = None,
    spawn: bool = False,
    snapshots: bool = True,
    deterministic: bool = False,
    include: Sequence[PathLike] = (),
    data: Sequence[str] = (),
    paused: bool = False,
    on: str | None = None,
    store: PathLike | None = None,
    profile: str | None = None,
    detach: bool = True,
    **cluster: Any,
) -> Run:
    """Start a script, a config, a manifest or a function, as `paceline run` does, and return.

    A list of words is a command, and with `module` the target names a module, as after -m. A
    function is called in every rank with `args` and `kwargs`. `cluster` takes the keys of a
    profile, with `kube_context` for `context`. With `detach=False`, a local run is killed if this
    process ends first.
    """
    from paceline.client.placing import note_unused, ranks_on_a_node, settings_for
    from paceline.client.trials import with_warm_start

    settings = settings_for(on, store, profile, cluster)
    if isinstance(args, str):
        raise InvalidValue(f"args is one string. Give a list, such as args=[{args!r}].")
    is_sent = settings.on == "k8s"
    local = local_store(None if is_sent and is_remote(store) else store)
    options = Options(
        args=() if callable(target) else args,
        nproc=ranks_on_a_node(nproc, settings),
        nodes=nodes,
        max_restarts=max_restarts,
        seed=seed,
        test=test,
        hang_timeout=hang_timeout,
        keep_checkpoints=keep_checkpoints,
        spawn=spawn,
        snapshots=snapshots,
        deterministic=deterministic,
        config=config,
        env=env or {},
        secrets=[*secrets, *settings.secrets],
        mounts=mounts,
        entrypoint=entrypoint,
        includes=[os.fspath(path) for path in include],
        data=data,
        paused=paused,
        has_gpus=bool(settings.gpus) if is_sent else None,
    )
    with store_errors():
        submission = with_warm_start(
            composed_from(target, context, options, name, args, kwargs, module), local
        )
    if not is_sent:
        note_unused(cluster)
        run = Run(LocalBackend.create(local, submission, given=name, detach=detach))
        if submission.job.plan.suspended:  # it counts as active until its controller has looked
            run.wait()
        return run
    from paceline.backends.kubernetes import submission as sending
    from paceline.client.placing import for_cluster
    from paceline.common.process import interruptible

    submission, settings = for_cluster(submission, options, settings, cluster)
    with interruptible(), store_errors():
        return Run(sending.create(local, submission, settings, name))


def composed_from(
    target: Target,
    context: PathLike | None,
    options: Options,
    name: str | None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    is_module: bool = False,
) -> "Submission":
    from paceline.frontends.compose import Module, compose

    folder = None if context is None else Path(context)
    if callable(target):
        from paceline.calls.call import pack

        call = pack(target, args, kwargs or {})
        submission = dataclasses.replace(compose(target, folder, options), call=call)
    elif not isinstance(target, str | os.PathLike | list | tuple):
        raise InvalidValue(f"submit takes a function, a file's path or a command, not {target!r}.")
    elif kwargs:
        raise InvalidValue("kwargs are for a function. Give a script its words by args.")
    elif isinstance(target, list | tuple):
        submission = compose(target, folder, options)
    else:
        submission = compose(Module(str(target)) if is_module else Path(target), folder, options)
    return submission if name is None else submission.with_job(name=dns_safe(name), given_name=name)
