"""Save the objects that training has made or swapped in, with their links to all others intact."""

import functools
import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from paceline.training.checkpoint.tracking import contents
from paceline.training.checkpoint.tracking.pickling import PROTOCOL, is_a_value

DATA = (torch.utils.data.Dataset, torch.utils.data.DataLoader, torch.utils.data.Sampler)


@functools.cache
def holds_state(kind: Any) -> bool:
    """Under a framework, the insides of data are left alone."""
    return contents.holds_state(kind) and not issubclass(kind, (type, *DATA))


def kind_of(value: object) -> str:
    return str(getattr(value, "__qualname__", type(value).__qualname__))


class Objects:
    def __init__(self, model: torch.nn.Module, named: Mapping[str, object]) -> None:
        """A restarted script makes the `named` objects itself, so only links to them are saved."""
        self._model, self._named = model, named
        self._names = {id(thing): name for name, thing in reversed(list(named.items()))}

    def can_save(self, value: object) -> bool:
        try:
            self.dump(value)
        except Exception:  # a class of the script's may raise anything
            return False
        return True

    def dump(self, value: object) -> dict[str, Any]:
        """Tensors stay outside the pickle, where snapshots copy them and a load moves them."""
        tensors: dict[int, torch.Tensor] = {}
        places: dict[int, int] = {}
        parameters = {id(each): name for name, each in self._model.named_parameters()}

        def link(thing: Any) -> object:
            if id(thing) in self._names:
                return self._names[id(thing)]
            if isinstance(thing, torch.Tensor):
                tensors[id(thing)], index = thing, places.setdefault(id(thing), len(places))
                is_parameter = isinstance(thing, torch.nn.Parameter)
                trains = thing.requires_grad and thing.is_leaf
                return index, is_parameter, trains, parameters.get(id(thing))
            kind: Any = type(thing)
            if issubclass(kind, DATA) or not is_a_value(kind):
                raise pickle.PicklingError(kind_of(thing))
            return None

        file = io.BytesIO()
        pickler = type("Pickler", (pickle.Pickler,), {"persistent_id": staticmethod(link)})
        pickler(file, PROTOCOL).dump(value)
        return {"pickle": file.getvalue(), "tensors": list(tensors.values())}

    def load(self, saved: Mapping[str, Any]) -> Any:
        parameters = dict(self._model.named_parameters())

        @functools.cache
        def follow(link: Any) -> object:
            if isinstance(link, str):
                return self._named[link]
            index, is_parameter, trains, name = link
            tensor, live = saved["tensors"][index], parameters.get(name)
            if live is not None and live.shape == tensor.shape:  # an optimizer may hold it
                live.detach().copy_(tensor)
                return live.requires_grad_(trains)
            return (
                torch.nn.Parameter(tensor, trains)
                if is_parameter
                else tensor.requires_grad_(trains)
            )

        kind = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(follow)})
        return kind(io.BytesIO(saved["pickle"])).load()
