"""`--notify`: post a message that Slack's webhooks accept when a run comes to rest."""

import html
import http.client
import json
import os
import re
import time
import urllib.error
import urllib.request

from paceline.common.redaction import mask
from paceline.errors import InvalidValue
from paceline.job.status import Cause, State

URL_VARIABLE = "PACELINE_NOTIFY_URL"

_URL = re.compile(r"https?://[-\w.:\[\]]+([/?][!-~]*)?", re.ASCII)
_TIMEOUT_SECONDS, _PAUSES = 4.0, (0, 0.5, 2)
_LONGEST_CAUSE = 500


def checked_url(url: object) -> str:
    if not isinstance(url, str) or not _URL.fullmatch(url.strip()):
        raise InvalidValue(  # which does not repeat it, since it is a secret
            f"--notify, or {URL_VARIABLE}, is no URL of a webhook. Give https://HOST/PATH, without "
            "a login or spaces."
        )
    return url.strip()


def notify(name: str, state: State, step: int | None, cause: Cause | None) -> str | None:
    """Post it, if a URL is set. Return a line for the log if that has failed."""
    if not (url := os.environ.get(URL_VARIABLE)):
        return None
    why = mask(cause.message).partition("\n")[0][:_LONGEST_CAUSE] if cause else None
    at = "" if step is None else f" at step {step}"
    text = f"{name} {'is ' * (state is State.SUSPENDED)}{state}{at}{f': {why}' if why else '.'}"
    # Slack would take <!channel> in an exception's text for a mention.
    message = {"text": html.escape(text, quote=False), "run": name, "state": state, "step": step}
    request = urllib.request.Request(
        url, json.dumps(message).encode(), {"Content-Type": "application/json"}
    )
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            urllib.request.build_opener(_NoRedirects).open(
                request, timeout=_TIMEOUT_SECONDS
            ).close()
            return None
        except urllib.error.HTTPError as error:
            trouble = f"it answers {error.code}"
            if error.code < 500 and error.code != 429:
                break
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            trouble = getattr(reason, "strerror", None) or type(reason).__name__
    return f"paceline: the URL of --notify has not taken the message: {trouble}."


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        """urllib would follow with a GET that lacks the message, and call that a success."""
