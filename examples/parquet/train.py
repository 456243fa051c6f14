"""Train on Fashion-MNIST in Hugging Face's Parquet layout, and register the result.

Staged first, or read where it is:
    paceline run train.py .. --data hf://datasets/zalando-datasets/fashion_mnist:./data
    paceline run train.py .. -- --source s3://BUCKET/fashion

It needs pyarrow and Pillow.
"""

import argparse
import io
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image

import paceline
from paceline import pytorch

sys.path.append(str(Path(__file__).resolve().parents[1] / "fashion_mnist"))
from trial import FashionTrial


class ParquetImages(torch.utils.data.Dataset):
    """Each loader worker reads a row group when it first needs one, and keeps it."""

    def __init__(self, source: str, split: str) -> None:
        self.rows, self.groups = [], {}
        for file in paceline.data.files(source):
            if Path(file.name).match(f"{split}-*.parquet"):
                layout = pq.read_metadata(file.open())
                for group in range(layout.num_row_groups):
                    count = layout.row_group(group).num_rows
                    self.rows += [(file, layout, group, row) for row in range(count)]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        file, layout, group, row = self.rows[index]
        if (file.name, group) not in self.groups:
            table = pq.ParquetFile(file.open(), metadata=layout).read_row_group(group, None, False)
            self.groups[file.name, group] = table.to_pylist()
        record = self.groups[file.name, group][row]
        pixels = torch.from_numpy(np.array(Image.open(io.BytesIO(record["image"]["bytes"]))))
        return (pixels[None] / 255 - 0.1307) / 0.3081, record["label"]


class ParquetTrial(FashionTrial):
    def loader(self, split: str) -> pytorch.DataLoader:
        images = ParquetImages(self.context.get_hparam("source"), split)
        size = self.context.get_per_slot_batch_size()
        return pytorch.DataLoader(images, size, shuffle=split == "train", num_workers=2)

    def build_training_data_loader(self) -> pytorch.DataLoader:
        return self.loader("train")

    def build_validation_data_loader(self) -> pytorch.DataLoader:
        return self.loader("test")


def main() -> None:
    staged = os.environ.get("PACELINE_DATA")
    parser = argparse.ArgumentParser()
    parser.add_argument("--source", default=staged, required=not staged)
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()
    hparams = {"global_batch_size": 128, "learning_rate": 0.01, "momentum": 0.5}
    with pytorch.init(hparams={**hparams, "source": options.source}) as context:
        trial = ParquetTrial(context)
        pytorch.Trainer(trial, context).fit(max_length=pytorch.Epoch(options.epochs))
        if version := paceline.models.register("fashion", trial.model, hparams=hparams):
            print(f"registered {version}")


if __name__ == "__main__":
    main()
