"""From what a user has typed to a source."""

import os
from collections.abc import Callable

from paceline.artifacts.from_folder import FolderSource, PathSource, StoredSource
from paceline.artifacts.source import Source
from paceline.errors import InvalidValue, NotFound
from paceline.store.catalog import Catalog, is_reference
from paceline.store.folder import Folder


def source_at(text: str, datasets: Callable[[], Catalog]) -> Source:
    """A bare word is a dataset's name or, if no dataset has it, a path."""
    if is_reference(text):
        try:
            return StoredSource(catalog := datasets(), catalog.find(text))
        except NotFound:
            if not os.path.exists(text):  # noqa: PTH110
                raise
    return source_of_uri(text)


def source_of_uri(text: str) -> Source:
    scheme = text.partition("://")[0].lower() if "://" in text else "file"
    if not text:
        raise InvalidValue("the source is empty. Give a path, a URL or a dataset's name.")
    if scheme == "file":
        return PathSource(Folder.at(text.removeprefix("file://")))
    if scheme == "s3":
        from paceline.artifacts.from_s3 import S3Source

        return S3Source(f"s3://{text.partition('://')[2]}")
    if scheme == "hf":
        from paceline.artifacts.from_hub import HubSource

        return HubSource(text)
    try:
        if scheme in ("http", "https"):
            from paceline.artifacts.from_http import HttpSource

            return HttpSource(text)
        return FolderSource(Folder.at(text))
    except InvalidValue:
        raise
    except (ImportError, ValueError) as error:
        raise InvalidValue(
            f"that {scheme}:// URL cannot be read: {error}. Give s3://, hf://, https:// or a path."
        ) from None
