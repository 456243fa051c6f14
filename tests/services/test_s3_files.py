"""Our file system against a real S3 server, with botocore as the second opinion."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.site import s3_client

from paceline.store.folder import Folder

NAMES = ["plain", "a b+c", "é/ü%20[*]", "x&y=<z>?#", "~'quote'"]


def test_files_of_any_name_and_size_come_back(bucket):
    folder, theirs = Folder.at(f"s3://{bucket}/f"), s3_client(os.environ["AWS_ENDPOINT_URL"])
    for name in NAMES:
        folder.write(name, name.encode())
        assert theirs.get_object(Bucket=bucket, Key=f"f/{name}")["Body"].read() == name.encode()
        assert folder.read(name, start=2) == name.encode()[2:]
    assert folder.tree() == {name: len(name.encode()) for name in NAMES}
    assert (folder.read("absent"), folder.size("absent"), folder.read("plain", 9)) == (
        None,
        None,
        b"",
    )

    Path("large").write_bytes(content := os.urandom(33 * 2**20))
    folder.fs.put_file("large", f"{bucket}/large")
    folder.fs.get_file(f"{bucket}/large", "back")
    assert Path("back").read_bytes() == content

    many = folder / "many"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: many.write(f"{n:04d}", b""), range(1005)))  # over a page
        winners = list(pool.map(lambda n: folder.create("once", bytes([n])), range(8)))
    assert len(many.names()) == 1005
    assert winners.count(True) == 1

    if (child := os.fork()) == 0:  # as a loader worker does, while a connection is open
        os._exit(folder.read("plain") != b"plain")
    assert (os.waitpid(child, 0)[1], folder.read("plain")) == (0, b"plain")
