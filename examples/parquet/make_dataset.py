"""Write Fashion-MNIST in Hugging Face's Parquet layout: `python make_dataset.py FOLDER [ROWS]`."""

import io
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

sys.path.append(str(Path(__file__).resolve().parents[1] / "fashion_mnist"))
from data import fashion_mnist


def as_png(pixels) -> dict:
    buffer = io.BytesIO()
    Image.fromarray(pixels[0].numpy()).save(buffer, "png")
    return {"bytes": buffer.getvalue(), "path": None}


def main(folder: str, rows: str = "60000") -> None:
    target = Path(folder, "fashion_mnist")
    target.mkdir(parents=True, exist_ok=True)
    for name, split in (("train", "train"), ("test", "t10k")):
        images = fashion_mnist(split)
        columns = {
            "image": [as_png(pixels) for pixels in images.pixels[: int(rows)]],
            "label": images.labels[: int(rows)].tolist(),
        }
        file = target / f"{name}-00000-of-00001.parquet"
        pq.write_table(pa.table(columns), file, row_group_size=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
