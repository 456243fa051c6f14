"""few_images.py FOLDER: the first 2,000 images of the sample, so that an epoch is short."""

import gzip
import sys
from pathlib import Path

ROWS = 2000

target = Path(sys.argv[1])
target.mkdir(exist_ok=True)
for path in (Path(__file__).parents[2] / "examples/fashion_mnist/sample").glob("*.gz"):
    size = 16 + ROWS * 784 if "images" in path.name else 8 + ROWS
    (target / path.name).write_bytes(gzip.compress(gzip.decompress(path.read_bytes())[:size]))
