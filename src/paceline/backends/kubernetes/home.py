"""A run's home on a cluster: the way to the cluster, and to the store there."""

import dataclasses
import functools

from paceline.backends.kubernetes.api import Cluster
from paceline.backends.kubernetes.claim_files import ClaimFileSystem
from paceline.backends.kubernetes.helper import HELPERS_SETTINGS, Helper
from paceline.job.cluster.settings import Settings
from paceline.plan import CLAIM_SCHEME
from paceline.store.folder import Folder
from paceline.store.pointer import Pointer
from paceline.store.runs import Store
from paceline.store.s3 import S3FileSystem
from paceline.store.s3_client import configured_endpoint, configured_region


class Home:
    """Making one costs nothing. Each part connects when it is first used."""

    def __init__(self, pointer: Pointer, cluster: Cluster | None = None) -> None:
        self.pointer, self._cluster = pointer, cluster
        self.settings = Settings.model_validate(pointer.settings)

    @classmethod
    def chosen(cls, settings: Settings, cluster: Cluster, before: Pointer | None = None) -> "Home":
        """With all that a later command, in another shell, needs in order to find it again."""
        settings = settings.updated(context=cluster.login.context, namespace=cluster.namespace)
        endpoint = region = None
        if before and before.store == settings.store:
            endpoint, region = before.endpoint, before.region
        elif settings.store and not settings.claim:
            endpoint, region = configured_endpoint(), configured_region()
        kubeconfig = cluster.login.kubeconfig
        return cls(Pointer(settings.store, settings.given(), kubeconfig, endpoint, region), cluster)

    @property
    def cluster(self) -> Cluster:
        context, namespace = self.settings.context, self.settings.namespace
        self._cluster = self._cluster or Cluster(context, namespace, self.pointer.kubeconfig)
        return self._cluster

    @property
    def label(self) -> str:
        return "/".join(filter(None, (self.settings.context, self.settings.namespace)))

    @functools.cached_property
    def helper(self) -> Helper:
        return Helper(self.cluster, self.settings)

    @functools.cached_property
    def store(self) -> Store:
        url = self.pointer.store or ""
        if self.settings.claim:
            files = ClaimFileSystem(lambda: self.helper.connect())
            return Store(Folder(files, url.removeprefix(CLAIM_SCHEME)))
        bucket = S3FileSystem(self.pointer.endpoint, self.pointer.region)
        return Store(Folder(bucket, url.removeprefix("s3://")))

    def reached_as(self, settings: Settings) -> "Home":
        """With their helper, since the image that the run had may be gone."""
        own = self.settings.updated(**settings.model_dump(include=set(HELPERS_SETTINGS)))
        return Home(dataclasses.replace(self.pointer, settings=own.given()), self._cluster)

    def has_store_of(self, other: "Home") -> bool:
        is_reached_alike = not self.settings.claim or self.label == other.label
        return is_reached_alike and self.pointer.store == other.pointer.store
