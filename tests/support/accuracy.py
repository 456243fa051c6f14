import runpy

import torch
from safetensors.torch import load_file

from support.cli import ROOT


def accuracy_of(model_folder, data_folder, rows=None):
    """Of pulled weights on Fashion-MNIST's test images, without paceline."""
    example = ROOT / "examples/fashion_mnist"
    network = runpy.run_path(example / "network.py")["build_network"]()
    network.load_state_dict(load_file(f"{model_folder}/model.safetensors"))
    images, labels = images_in(data_folder, rows)
    with torch.no_grad():
        return (network(images).argmax(1) == labels).double().mean().item()


def images_in(data_folder, rows=None):
    """The test images, as the example prepares them, and their labels."""
    data = runpy.run_path(ROOT / "examples/fashion_mnist/data.py")
    pixels = data["read"](data_folder / "t10k-images-idx3-ubyte.gz", header_bytes=16)
    labels = data["read"](data_folder / "t10k-labels-idx1-ubyte.gz", header_bytes=8)
    test = data["Images"](pixels, labels, rows or len(labels))
    return next(iter(torch.utils.data.DataLoader(test, len(test))))
