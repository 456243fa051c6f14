"""Files of a repository on Hugging Face: `hf://datasets/OWNER/NAME[@REVISION][/PATH]`.

Their client lists the files and knows the user's token and endpoint. The bytes come by HTTP, so
that they resume like any others.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from paceline.artifacts.from_http import read_url
from paceline.artifacts.source import Entry, Source, hash_of
from paceline.errors import InvalidValue, NotFound, UsageError

_URI = re.compile(
    r"hf://(?:(?P<kind>dataset|space|model)s/)?(?P<repository>[-\w.]+/[-\w.]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<path>.+))?"
)


class HubSource(Source):
    def __init__(self, uri: str) -> None:
        self.label = uri.rstrip("/")
        if not (parts := _URI.fullmatch(self.label)):
            raise InvalidValue(f"{uri} names no repository. Write hf://datasets/OWNER/NAME/PATH.")
        try:
            import huggingface_hub
        except ImportError:
            raise UsageError("hf:// needs its client: pip install huggingface_hub") from None
        self._hub, self._top = huggingface_hub, parts["path"] or ""
        self._repository, self._kind = parts["repository"], parts["kind"] or "model"
        self._revision = unquote(parts["revision"] or "main")

    def _list(self) -> Iterator[Entry]:
        from huggingface_hub.errors import HfHubHTTPError

        api, where = self._hub.HfApi(), {"repo_type": self._kind}
        try:
            commit = api.repo_info(self._repository, revision=self._revision, **where).sha  # type: ignore[arg-type]
            self._revision = commit or self._revision  # a branch may move meanwhile
            tree = api.list_repo_tree(
                self._repository,
                recursive=True,
                revision=self._revision,
                **where,  # type: ignore[arg-type]
            )
            files = {each.path: each for each in tree if isinstance(each, self._hub.RepoFile)}
        except HfHubHTTPError as error:
            raise NotFound(
                f"Hugging Face answers {error.response.status_code} for {self.label}. Check its "
                "name, that a dataset's starts with hf://datasets/, and HF_TOKEN."
            ) from None
        except Exception as error:  # whatever the client's own HTTP library raises
            raise ConnectionError(f"Hugging Face does not answer ({error})") from None
        if self._top in files:
            files, self._top = {self._top: files[self._top]}, self._top.rpartition("/")[0]
        prefix = f"{self._top}/".lstrip("/")
        for path, file in files.items():
            if path.startswith(prefix):
                tag = file.lfs.sha256 if file.lfs else file.blob_id
                yield Entry(path.removeprefix(prefix), file.size, tag)

    def read(self, entry: Entry, start: int, end: int | None) -> Iterator[bytes]:
        path = f"{self._top}/{entry.path}".lstrip("/")
        url = self._hub.hf_hub_url(
            self._repository, path, repo_type=self._kind, revision=self._revision
        )
        token = self._hub.get_token()
        login = {"Authorization": f"Bearer {token}"} if token else {}
        span = (start, end) if end and (start, end) != (0, entry.size) else None
        return read_url(url, f"{self.label} ({entry.path})", span, {}, login)

    def is_right(self, entry: Entry, copy: Path) -> bool:
        if len(entry.tag) == 64:
            return hash_of(copy, "sha256") == entry.tag
        return hash_of(copy, "sha1", prefix=b"blob %d\0" % (entry.size or 0)) == entry.tag
