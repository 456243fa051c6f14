"""The exceptions that paceline raises. Each message says what, where, and what to do next."""

import contextlib
import difflib
import errno
from collections.abc import Iterable, Iterator

DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


class PacelineError(Exception):
    """The base class. Its message stands alone, so it is shown without a traceback."""


class UsageError(PacelineError):
    """Bad input. Trying again cannot help, so a run that meets one is not restarted."""


class InvalidValue(UsageError, ValueError):
    """An argument has the right type and a wrong value."""


class InvalidType(UsageError, TypeError):
    """An argument, or a class, has the wrong shape."""


class InvalidCall(UsageError, RuntimeError):
    """A call, or a result handed to paceline, makes no sense at this point."""


class InvalidExperimentException(UsageError):
    """A trial is put together wrongly."""


class CheckpointNotFound(UsageError):
    """No whole checkpoint has the given id or path."""


class NotFound(UsageError, LookupError):
    """No dataset, model or file has the given name or URL."""


class SourceChanged(PacelineError):
    def __init__(self, file: str) -> None:
        super().__init__(f"{file} has changed while it was being copied. Try again.")


class FormatError(UsageError):
    """A stored file is not in a format that this release reads."""


class Changed(FormatError):
    """The script has other data, models or settings than its checkpoint. The run is suspended."""


class UnusedValues(UsageError):
    """A search varies hyperparameters that do not reach its script."""


class Diverged(PacelineError):
    """Training has made a weight NaN or infinite."""


class CheckpointError(PacelineError):
    """A checkpoint could not be written."""


class ClusterError(PacelineError):
    """A cluster or its store has refused, or cannot start what was asked."""


class Unreachable(ClusterError):
    """A cluster or its store does not answer just now."""


class RunFailed(PacelineError):
    """A run has no result, and left no exception that could be raised in its place."""


class InvalidHP(Exception):
    """Raise this in a trial to reject its hyperparameters. The process exits with status 0."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that names the nearest choice, or nothing."""
    bare = {choice.lstrip("-"): choice for choice in choices}  # dashes make all flags look alike
    nearest = difflib.get_close_matches(word.lstrip("-"), list(bare), n=1)
    return f" Did you mean '{bare[nearest[0]]}'?" if nearest else ""


def disk_trouble(error: OSError, place: object) -> str:
    if error.errno == errno.EROFS:
        return f"the disk of {place} is read-only. Mount it for writing."
    return f"the disk of {place} is full ({error.strerror}). Make room there."


@contextlib.contextmanager
def store_errors() -> Iterator[None]:
    """Turn the errors of a bucket's or a PVC's file system into a PacelineError."""
    try:
        yield
    except BrokenPipeError:
        raise
    except ConnectionError as error:
        raise Unreachable(f"{error.strerror or error}. Check the network.") from None
    except OSError as error:
        if "://" not in str(error.filename):
            if error.errno in DISK_ERRORS:
                raise PacelineError(disk_trouble(error, error.filename or "the store")) from None
            raise
        is_bucket = str(error.filename).startswith("s3://")
        parts = "the bucket's name and your keys" if is_bucket else "the claim's room, and --user"
        raise ClusterError(f"{error.filename}: {error.strerror}. Check {parts}.") from None
