"""Fashion-MNIST (Zalando Research, MIT licence), from the first place that has it.

FASHION_MNIST_DIR and FASHION_MNIST_URL replace the first two places. `python data.py FOLDER`
copies the files into FOLDER.
"""

import fcntl
import gzip
import hashlib
import http.client
import os
import shutil
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

INSTALLED = "/usr/share/datasets/fashion-mnist"  # Debian's dataset-fashion-mnist
PUBLISHER = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
SAMPLE = Path(__file__).with_name("sample")
TRAINING_ROWS, SAMPLE_ROWS = 60_000, 8_000

# Of the content, which is the same however a mirror has compressed it.
CHECKSUMS = {
    "t10k-images-idx3": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    "train-images-idx3": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
}
SHA256 = {f"{name}-ubyte.gz": checksum for name, checksum in CHECKSUMS.items()}
LARGEST_DOWNLOAD = 64 * 2**20
SECONDS_BEFORE_ANOTHER_TRY = 600


class Images(Dataset):
    """`rows` may exceed the images, which then repeat."""

    def __init__(self, pixels: np.ndarray, labels: np.ndarray, rows: int) -> None:
        self.pixels = torch.from_numpy(pixels.reshape(-1, 1, 28, 28).copy())
        self.labels = torch.from_numpy(labels.astype(np.int64))
        self.rows = rows

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        if index >= self.rows:
            raise IndexError(index)
        index %= len(self.labels)
        return (self.pixels[index] / 255 - 0.1307) / 0.3081, self.labels[index]


def fashion_mnist(split: str) -> Images:
    """`split` is "train" or "t10k"."""
    folder = locate()
    pixels = read(folder / f"{split}-images-idx3-ubyte.gz", header_bytes=16)
    labels = read(folder / f"{split}-labels-idx1-ubyte.gz", header_bytes=8)
    is_sample = split == "train" and len(labels) == SAMPLE_ROWS
    if is_sample and os.environ.get("RANK", "0") == "0":
        print(
            "Fashion-MNIST is neither installed nor downloadable. Using the sample of "
            f"{SAMPLE_ROWS:,} images, repeated to an epoch's full length."
        )
    return Images(pixels, labels, TRAINING_ROWS if is_sample else len(labels))


def locate() -> Path:
    folder = Path(os.environ.get("FASHION_MNIST_DIR", INSTALLED))
    return folder if is_complete(folder) else download() or SAMPLE


def read(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def is_complete(folder: Path) -> bool:
    return all((folder / name).is_file() for name in SHA256)


def download() -> Path | None:
    """One rank downloads while the others wait, so all of them end up with the same data."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fashion-mnist")
    cache.mkdir(parents=True, exist_ok=True)
    failure = cache / "failed"
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_complete(cache):
            return cache
        if failure.exists() and time.time() - failure.stat().st_mtime < SECONDS_BEFORE_ANOTHER_TRY:
            return None
        try:
            for name in SHA256:
                if not (cache / name).exists():
                    fetch(name, cache)
        except (OSError, EOFError, ValueError, http.client.HTTPException) as error:
            print(f"Fashion-MNIST could not be downloaded: {error}")
            failure.touch()
            return None
    return cache


def fetch(name: str, folder: Path) -> None:
    url = f"{os.environ.get('FASHION_MNIST_URL', PUBLISHER)}/{name}"
    with urllib.request.urlopen(url, timeout=10) as response:
        data = response.read(LARGEST_DOWNLOAD)
    partial = folder / f"{name}.part"
    partial.write_bytes(data)
    with gzip.open(partial) as content:
        if hashlib.sha256(content.read(LARGEST_DOWNLOAD)).hexdigest() != SHA256[name]:
            raise ValueError(f"{url} does not match its checksum")
    partial.replace(folder / name)


if __name__ == "__main__":
    source, target = locate(), Path(sys.argv[1])
    target.mkdir(parents=True, exist_ok=True)
    for name in SHA256:
        shutil.copyfile(source / name, target / f"{name}.part")
        (target / f"{name}.part").replace(target / name)
    print(f"copied Fashion-MNIST from {source}")
