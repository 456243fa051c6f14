"""Datasets and models on a real S3 server, filled by botocore."""

import itertools
import os
import shutil
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.accuracy import accuracy_of
from support.cli import ROOT, wait_for, write
from support.servers import relay
from support.site import s3_client
from support.trees import tree

import paceline
from paceline.errors import FormatError
from paceline.store.catalog import INCOMPLETE

MIB = 2**20


def upload(bucket, files, prefix="d"):
    """A list is the parts of one upload."""
    client = s3_client(os.environ["AWS_ENDPOINT_URL"])

    def put(name):
        place = {"Bucket": bucket, "Key": f"{prefix}/{name}"}
        if isinstance(files[name], bytes):
            client.put_object(**place, Body=files[name])
            return
        place["UploadId"] = client.create_multipart_upload(**place)["UploadId"]
        parts = [
            {"PartNumber": n, "ETag": client.upload_part(**place, PartNumber=n, Body=body)["ETag"]}
            for n, body in enumerate(files[name], start=1)
        ]
        client.complete_multipart_upload(**place, MultipartUpload={"Parts": parts})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(put, files))
    return {
        name: body if isinstance(body, bytes) else b"".join(body) for name, body in files.items()
    }


def parts(*sizes):
    return [os.urandom(size * MIB) for size in sizes]


def test_a_prefix_of_several_pages_and_one_object_are_pulled(bucket):
    files = {f"{n % 7}/{n} é+%.txt": b"%d" % n for n in range(1003)}
    whole = upload(bucket, {**files, "empty": b"", "even": parts(6, 6, 1), "odd": parts(5, 7, 1)})
    upload(bucket, {"a": b"next door"}, prefix="d2")
    paceline.data.pull(f"s3://{bucket}/d/", "all")
    paceline.data.pull(f"s3://{bucket}/d/odd", "one")
    assert (tree("all"), tree("one")) == (whole, {"odd": whole["odd"]})


def test_a_transfer_that_is_killed_half_way_goes_on_where_it_was(cli, bucket, minio, monkeypatch):
    whole, held = upload(bucket, {"large": parts(*[8] * 20)}), threading.Event()
    with relay(minio) as wire:
        monkeypatch.setenv("AWS_ENDPOINT_URL", wire.url)
        wire.tamper = lambda data: data if wire.relayed < 130 * MIB or held.wait() else None
        pulling = cli.start("data", "pull", f"s3://{bucket}/d", "out")
        wait_for(lambda: wire.relayed >= 130 * MIB)
        pulling.process.kill()
        pulling.finish(-9)
        held.set()
    assert [path.name for path in Path("out").iterdir()] == [INCOMPLETE]
    with relay(minio) as wire:
        monkeypatch.setenv("AWS_ENDPOINT_URL", wire.url)
        cli("data", "pull", f"s3://{bucket}/d", "out")
    assert wire.relayed < 100 * MIB
    assert tree("out") == whole


@pytest.mark.parametrize("content", [os.urandom(MIB), parts(5, 1)], ids=["whole", "in parts"])
def test_a_file_that_is_corrupted_on_the_way_is_fetched_again(bucket, minio, monkeypatch, content):
    whole, count = upload(bucket, {"f": content}), itertools.count()

    def flipped(data):
        return data[:-1] + bytes([data[-1] ^ 1]) if len(data) > 9999 else data

    with relay(minio) as wire:
        monkeypatch.setenv("AWS_ENDPOINT_URL", wire.url)
        wire.tamper = flipped
        with pytest.raises(FormatError, match=r"f of s3://.* does not match"):
            paceline.data.pull(f"s3://{bucket}/d", "out")
        assert not Path("out/f").exists()
        wire.tamper = lambda data: flipped(data) if len(data) > 9999 and not next(count) else data
        paceline.data.pull(f"s3://{bucket}/d", "fresh")
    assert tree("fresh") == whole


def test_a_wrong_key_and_a_missing_bucket_are_named(cli, bucket, monkeypatch):
    upload(bucket, {"a": b"1"})
    assert "NoSuchBucket" in cli("data", "pull", "s3://absent/d", "out", status=1)
    assert "no files at" in cli("data", "pull", f"s3://{bucket}/absent", "out", status=2)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-dummy")
    said = cli("run", write("t.py", ""), "--data", f"s3://{bucket}/d:./out", status=1)
    assert "SignatureDoesNotMatch" in said
    assert "another-dummy" not in said
    assert not Path("out").exists()


def test_four_ranks_on_two_nodes_download_once_through_a_break(cli, bucket, minio, monkeypatch):
    whole, breaks = upload(bucket, {"large": parts(*[8] * 5)}), iter([None])
    script = write("t.py", "import os; print('size', os.path.getsize('in/large'))")
    with relay(minio) as wire:
        monkeypatch.setenv("AWS_ENDPOINT_URL", wire.url)
        wire.tamper = lambda data: data if wire.relayed < 20 * MIB else next(breaks, data)
        said = cli("run", script, "--nodes", 2, "--nproc", 2, "--data", f"s3://{bucket}/d:./in")
    assert said.count(f"size {40 * MIB}") == 4
    assert not list(breaks)
    assert wire.relayed < 49 * MIB
    assert tree("in") == whole


def register_a_number(store, number):
    save_file({"w": torch.tensor(number)}, file := f"{number}.safetensors")
    return paceline.models.register("m", file, store=store).number


@pytest.mark.parametrize("store", ["../store", "s3://{}/team"])
def test_ten_processes_that_register_at_once_get_ten_versions(bucket, store):
    store = store.format(bucket)
    with ProcessPoolExecutor(10, get_context("fork")) as pool:
        numbers = list(pool.map(register_a_number, [store] * 10, range(10)))
    assert sorted(numbers) == list(range(1, 11))
    for own, number in enumerate(numbers):
        paceline.models.pull(f"m:{number}", "out", store=store)
        assert load_file("out/model.safetensors")["w"] == own


def test_the_parquet_example_trains_alike_staged_and_remotely(cli, bucket, monkeypatch):
    for name in ("parquet", "fashion_mnist"):
        shutil.copytree(ROOT / "examples" / name, name)
    monkeypatch.setenv("FASHION_MNIST_DIR", str(Path("fashion_mnist/sample").absolute()))
    cli("exec", "--", "python", "parquet/make_dataset.py", "../made", 2000)
    upload(bucket, tree("../made"))
    run = ["run", "parquet/train.py", ".", "--nproc", 2, "--seed", 1, "--name"]
    cli(*run, "staged", "--data", f"s3://{bucket}/d:./data")
    cli(*run, "remote", "--", "--source", f"s3://{bucket}/d")  # its workers fork after S3 is used
    staged, remote = (paceline.models.describe(f"fashion:{number}").about for number in (1, 2))
    assert staged["metrics"] == remote["metrics"]
    assert [used["source"] for used in staged["data"]] == [f"s3://{bucket}/d"]

    cli("rm", "staged", "remote")
    cli("models", "pull", "fashion:1", "model")
    accuracy = accuracy_of("model", Path("fashion_mnist/sample"), rows=2000)
    assert accuracy == pytest.approx(staged["metrics"]["accuracy"], abs=1e-9)
    assert accuracy > 0.2
