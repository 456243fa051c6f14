"""Which version of each dataset a run has used."""

from dataclasses import dataclass

from paceline.job.plan import DataMount, Plan
from paceline.store.folder import Folder, Format, JsonFile

RECEIPT = ".paceline-data.json"
"""In a folder that holds a whole copy of a dataset."""
INCOMPLETE = "INCOMPLETE.paceline"
"""In a folder that does not yet."""


@dataclass(frozen=True)
class UsedData:
    source: str
    path: str
    digest: str
    files: int
    size: int


class UsedDatasets:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def record(self, wish: DataMount) -> JsonFile[UsedData]:
        """The first pod to look at the source creates it, and so decides for all."""
        name = f"{wish.launch:06d}.{wish.index}.json"
        return JsonFile(self.folder, name, Format("paceline.used-data"), UsedData)

    def of(self, plan: Plan) -> list[UsedData]:
        return list(filter(None, (self.record(wish).read() for wish in plan.data)))

    def up_to(self, launch: int) -> list[UsedData]:
        """All that has had a part in the weights of that launch."""
        places = (name.split(".")[:2] for name in self.folder.names())
        wishes = (DataMount("", "", int(number), int(index)) for number, index in places)
        used = (self.record(wish).read() for wish in wishes if wish.launch <= launch)
        return list(dict.fromkeys(filter(None, used)))
