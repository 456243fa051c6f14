"""Make a Job of a manifest, and revise one for a resume."""

import dataclasses
import hashlib
import json
import posixpath
import shlex
from pathlib import Path

from paceline.common.yaml_file import Document, read_documents
from paceline.errors import InvalidValue
from paceline.job.names import dns_safe
from paceline.job.options import OPTIONS, Options
from paceline.job.plan import Plan, Program
from paceline.job.spec import Job, Mount, Origin, Submission, UserManifest
from paceline.kubeflow.manifest import ReadManifest, read_manifest, with_options
from paceline.kubeflow.pods import stage_of

_TAKEN_IN = ("ConfigMap", "Secret", "PersistentVolumeClaim", "Namespace")


def compose_manifest(
    documents: list[Document], target: Path, context: Path | None, options: Options
) -> Submission:
    _refuse_launcher_options(options)
    read = read_manifest(documents, target)
    (jobs, secrets), manifest = read.jobs_and_secrets(options), _manifest_of(read, options)
    suspended = jobs[-1]["spec"].get("runPolicy", jobs[-1]["spec"]).get("suspend", False)
    workdir = str((context or Path()).absolute())
    plan = Plan(Program("manifest", str(target)), workdir, seed=0, suspended=suspended)
    source = Origin(
        str(target.absolute()),
        str(context.resolve()) if context else None,
        withheld=[str(target.resolve())] if secrets else [],
    )
    job = Job(dns_safe(jobs[-1]["metadata"]["name"]), plan, source, manifest)
    notes = []
    if count := len(read.warnings):
        notes.append(
            f"for a cluster, `paceline check {target}` has {count} warning{'s' * (count > 1)}."
        )
    return Submission(_with_stand_ins(job, options), {}, notes, secrets, read.companions())


def revise_manifest(job: Job, options: Options) -> Submission:
    """Read the file again if it is there, for its Secrets and for the user's fixes."""
    assert job.manifest is not None
    _refuse_launcher_options(options)
    manifest, submission, target = job.manifest, Submission(job), Path(job.source.target)
    if target.is_file():
        read = read_manifest(read_documents(target), target)
        secrets, now = read.jobs_and_secrets(Options())[1], _manifest_of(read, Options())
        submission = Submission(job, secret_objects=secrets, companions=read.companions())
        if now.digest != manifest.digest:
            submission.notes.append(
                f"{target} has changed, and now gives the jobs and their sizes."
            )
            manifest = dataclasses.replace(manifest, jobs=now.jobs, digest=now.digest)
        manifest = dataclasses.replace(manifest, config_maps=now.config_maps, others=now.others)
        if secrets:
            source = dataclasses.replace(job.source, withheld=[str(target.resolve())])
            job = dataclasses.replace(job, source=source)
    jobs = [with_options(each, options) for each in manifest.jobs]
    job = dataclasses.replace(job, manifest=dataclasses.replace(manifest, jobs=jobs))
    return dataclasses.replace(submission, job=_with_stand_ins(job, options))


def _manifest_of(read: ReadManifest, options: Options) -> UserManifest:
    others = [o for o in read.objects if o not in read.jobs and o.kind not in _TAKEN_IN]
    as_written = json.dumps(read.jobs_and_secrets(Options())[0], sort_keys=True)
    return UserManifest(
        read.jobs_and_secrets(options)[0],
        read.values("ConfigMap"),
        [f"{each.kind} {each.name}" for each in others],
        digest=hashlib.sha256(as_written.encode()).hexdigest(),
    )


def _with_stand_ins(job: Job, options: Options) -> Job:
    assert job.manifest is not None
    mounts = {mount.pod: mount for mount in (*job.manifest.mounts, *map(_mount, options.mounts))}
    try:
        entrypoint = shlex.split(options.entrypoint or "") or job.manifest.entrypoint
    except ValueError:
        raise InvalidValue("--entrypoint has a quote that is never closed. Close it.") from None
    manifest = dataclasses.replace(
        job.manifest,
        mounts=list(mounts.values()),
        entrypoint=entrypoint,
        nproc=options.nproc or job.manifest.nproc,
    )
    last = stage_of(manifest.jobs[-1], False).resource
    fewest, most = last.elastic_range or (last.pod_count, last.pod_count)
    plan = dataclasses.replace(job.plan, nodes=last.pod_count, min_nodes=fewest, max_nodes=most)
    return dataclasses.replace(job, plan=plan, manifest=manifest)


def _mount(text: str) -> Mount:
    host, _, pod = text.rpartition(":")
    pod = "/" + posixpath.normpath(pod).lstrip("/") if pod.startswith("/") else ""
    if not host or pod in ("", "/"):
        raise InvalidValue(f"--mount {text} must be HOST:POD, such as ./src:/workspace.")
    if not Path(host).expanduser().exists():
        raise InvalidValue(
            f"--mount {text}: there is no {host}. Give a file or folder that exists."
        )
    return Mount(str(Path(host).expanduser().resolve()), pod)


def _refuse_launcher_options(options: Options) -> None:
    if refused := [name for name in options.given() if not OPTIONS[name].for_manifests]:
        flag = OPTIONS[refused[0]].flag
        what = flag.name if flag else "arguments after --"
        raise InvalidValue(f"a manifest runs its own command, and takes no {what}. Edit the file.")
