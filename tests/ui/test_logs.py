"""The tail of a run's logs."""

from fsspec.implementations.local import LocalFileSystem
from ui.stores import made_run

from paceline.store import segments
from paceline.store.logs import LINES, LogTail, LogWriter


def texts(answer):
    return [line["text"] for line in answer["lines"]]


def test_lines_come_in_time_order_and_by_source(ui):
    logs = made_run("train").logs
    pod, rank = LogWriter(logs, "worker-0"), LogWriter(logs, "worker-0", 1, 1)
    pod.write_timed([(1, "a"), (3, "c")])
    rank.write_timed([(2, "b")])
    first = ui.get("logs", name="train")
    assert (texts(first), first["sources"]) == (["a", "b", "c"], ["rank 1", "worker-0"])
    assert not first["is_cut"]
    LogWriter(logs, "worker-0", 1, 2).write_timed([(4, "again")])
    assert texts(ui.get("logs", name="train", source="rank 1")) == ["b", "again"]
    assert ui.get("logs", name="train")["lines"][:3] == first["lines"]


def test_of_a_huge_log_only_the_end_is_read_and_a_quiet_rank_is_kept(monkeypatch):
    monkeypatch.setattr(segments, "_LOCAL_SEGMENT_BYTES", 2**20)
    logs = made_run("train").logs
    LogWriter(logs, "worker-0", 1, 1).write(["quiet"])
    loud = LogWriter(logs, "worker-0", 0, 1)
    for block in range(50):
        loud.write([f"{block * 1000 + i:0100}" for i in range(1000)])
    sizes, cat_file = [], LocalFileSystem.cat_file

    def counting(*args, **options):
        sizes.append(len(data := cat_file(*args, **options)))
        return data

    monkeypatch.setattr(LocalFileSystem, "cat_file", counting)
    answer = (tail := LogTail(logs)).read()
    assert list(map(int, texts(answer))) == list(range(50_000 - LINES, 50_000))
    assert answer["is_cut"]
    assert 0 < sum(sizes) < 300_000
    sizes.clear()
    assert (texts(tail.read("rank 1")), sizes) == (["quiet"], [])


def test_a_giant_line_is_shortened_or_skipped_and_the_next_is_shown():
    logs = made_run("train").logs
    writer, tail = LogWriter(logs, "worker-0", 0, 1), LogTail(logs)
    writer.write(["x" * 10_000])
    assert texts(tail.read()) == ["x" * 4000 + "…"]
    writer.write(["y" * 10**6, "next"])
    assert (texts(answer := tail.read()), answer["is_cut"]) == (["next"], True)


def test_a_search_reads_each_part_once_and_a_bounded_part_at_a_time(monkeypatch):
    monkeypatch.setattr("paceline.store.logs._BYTES_SEARCHED_AT_ONCE", 5000)
    logs, wanted = made_run("train").logs, []
    for rank in (0, 1):
        lines = [f'{"Été" if n % 7 else "no"} "{n}" of {rank}' for n in range(300)]
        LogWriter(logs, "worker-0", rank, 1).write([*lines[:99], "x" * 12_000, *lines[99:]])
        wanted += [line for line in lines if "Été" in line]
    tail, left = LogTail(logs, 'éTÉ "'), [sum(logs.sizes().values())]
    while left[-1]:
        left.append((answer := tail.read())["bytes_left"])
        assert 0 < left[-2] - left[-1] <= 10_000
    assert texts(answer) == texts(tail.read()) == wanted
