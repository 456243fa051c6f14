"""Train the trial. This file works under python, torchrun and `paceline run` alike."""

from pathlib import Path

import yaml
from trial import FashionTrial

import paceline
from paceline import pytorch


def main() -> None:
    config = yaml.safe_load(Path(__file__).with_name("const.yaml").read_text())
    with pytorch.init(hparams=config["hyperparameters"], exp_conf=config) as context:
        trainer = pytorch.Trainer(FashionTrial(context), context)
        if paceline.get_cluster_info():  # started from const.yaml, which has the length and periods
            trainer.fit()
        else:
            trainer.fit(max_length=pytorch.Epoch(1), checkpoint_period=pytorch.Batch(100))


if __name__ == "__main__":
    main()
