"""`python -m paceline.pytorch.entrypoint module:Class` trains the trial that a config names."""

import importlib
import logging
import sys

import paceline
from paceline import pytorch
from paceline.errors import InvalidValue, did_you_mean


def main(spec: str) -> None:
    logging.basicConfig(level=logging.INFO, format=paceline.LOG_FORMAT)
    module_name, _, class_name = spec.partition(":")
    module = importlib.import_module(module_name)
    trial_class = getattr(module, class_name, None)
    if not (isinstance(trial_class, type) and issubclass(trial_class, pytorch.PyTorchTrial)):
        raise InvalidValue(
            f"{module.__file__} has no PyTorchTrial named {class_name}."
            f"{did_you_mean(class_name, vars(module).keys() - {class_name})} Fix `entrypoint`."
        )
    with pytorch.init() as context:
        pytorch.Trainer(trial_class(context), context).fit()


if __name__ == "__main__":
    main(sys.argv[1])
