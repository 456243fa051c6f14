"""Fit a job to pods: its image, its ranks over nodes, and the place of its code. No I/O."""

import dataclasses
import os
import sys
from pathlib import Path

from paceline.backends.base import Choice
from paceline.backends.kubernetes.settings import Settings, pod_resources
from paceline.backends.sizing import ranks_for, sized
from paceline.errors import InvalidValue
from paceline.job.options import Options
from paceline.job.plan import WORK_FOLDER, CodeLayout
from paceline.job.spec import Submission
from paceline.kubeflow.quantity import amount, gpus, parse_quantity


def ranks_per_pod(settings: Settings, kind: str = "auto") -> int:
    resources = pod_resources(settings)
    return ranks_for(kind, settings.gpus or gpus(resources), int(amount(resources, "cpu")))


def fitted(
    submission: Submission, options: Options, settings: Settings, choice: Choice
) -> tuple[Submission, Settings]:
    """Fit a job that goes to a cluster for the first time. One that has run keeps its size.

    What a manifest or a config says of its pods comes after flags, and before a profile.
    """
    job, wanted, is_new = submission.job, submission.requirements, submission.job.plan.launch == 1
    if job.manifest:
        settings = for_manifest(settings, choice)
        namespace = job.manifest.jobs[-1]["metadata"].get("namespace")
        if namespace and "namespace" not in choice.explicit:
            settings = settings.updated(namespace=str(namespace))
        if is_new and (options.mounts or options.entrypoint):
            note = "--mount and --entrypoint have no effect on a cluster, which has the image."
            submission = submission.with_notes(note)
        return submission, settings
    if wanted and wanted.image and "image" not in choice.explicit:
        if wanted.is_image_outdated:
            note = f"{wanted.image} is too old, so the default image or the profile's is used."
            submission = submission.with_notes(note)
        else:
            settings = settings.updated(image=wanted.image)
    if wanted and is_new and (keys := ", ".join(wanted.unused_keys)):
        submission = submission.with_notes(f"these keys have no effect here: {keys}.")
    cpus = int(parse_quantity(settings.cpu) or 0)
    submission, needed = sized(submission, options, settings.gpus, cpus, ranks_per_pod(settings))
    return submission, settings if needed == settings.gpus else settings.updated(gpus=needed)


def for_manifest(settings: Settings, choice: Choice) -> Settings:
    """A manifest has its own image and resources. A flag overrides them, but a profile does not."""
    its_own = {"image", "gpus", "cpu", "memory", "disk"}
    return settings.updated(**dict.fromkeys(its_own - choice.explicit))


def with_layout(submission: Submission, settings: Settings) -> Submission:
    """Place the code and the working folder in a pod as they lie here, so relative paths hold."""
    job, plan = submission.job, submission.job.plan
    workdir = Path(plan.workdir).resolve()
    code = Path(job.source.code or workdir)
    top = Path(os.path.commonpath([code, workdir]))

    def in_pod(path: Path) -> str:
        return str(Path(WORK_FOLDER, "code", path.relative_to(top)))

    if (script := job.script) and not script.is_relative_to(code):
        raise InvalidValue(f"{script} is outside {code}, which is sent. Give it as CONTEXT.")
    for entry in (e for e in settings.pip if e.endswith((".txt", ".whl")) and ":" not in e):
        path = (workdir / entry).resolve()
        if not Path(entry).is_absolute() and not (path.is_file() and path.is_relative_to(code)):
            raise InvalidValue(f"--pip {entry} is no file in {code}, which is sent. Put it there.")
    # Folders of the code that are importable here, by PYTHONPATH or an editable install.
    importable = (Path(each).resolve() for each in sys.path[1:] if not each.startswith(sys.prefix))
    layout = CodeLayout(
        in_pod(code),
        in_pod(workdir),
        in_pod(script) if script else plan.program.target,
        [*settings.pip, *(["huggingface_hub"] if plan.reads_from("hf") else [])],
        [in_pod(path) for path in importable if path.is_relative_to(code)],
    )
    search = plan.search and dataclasses.replace(plan.search, lanes=plan.search.most_at_once)
    return submission.with_plan(shipped=layout, search=search)
