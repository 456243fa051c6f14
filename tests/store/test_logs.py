"""Lines as a terminal would leave them, and the end of a long log."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

from paceline.store import segments
from paceline.store.folder import Folder
from paceline.store.log_pump import LineSplitter
from paceline.store.logs import LogReader, LogWriter


def split(chunks, pause=0.1):
    splitter = LineSplitter()
    lines = [line for at, chunk in enumerate(chunks) for line in splitter.feed(chunk, at * pause)]
    return lines + splitter.flush()


class Chunks(io.StringIO):
    def __init__(self):
        super().__init__()
        self.chunks = []

    def write(self, text):
        self.chunks.append(text.encode())


def test_nested_progress_bars_are_stored_once():
    screen = Chunks()
    options = {"file": screen, "mininterval": 0, "miniters": 1}
    screen.write("seed 7\n")
    for epoch in tqdm(range(3), "epochs", **options):
        list(tqdm(range(40), "batches", leave=False, **options))
        tqdm.write(f"epoch {epoch}", screen)
    for chunks in (screen.chunks, [b"".join(screen.chunks)]):
        *lines, bar = split(chunks, pause=0.05)
        assert lines == ["seed 7", "epoch 0", "epoch 1", "epoch 2"]
        assert bar.startswith("epochs: 100%")


@given(st.lists(st.text("aé ", max_size=3)), st.sampled_from(["\n", "\r\n"]), st.integers(1, 5))
def test_plain_lines_come_whole_however_they_are_cut(lines, ending, size):
    data = "".join(line + ending for line in [*(each.strip() for each in lines), "end"]).encode()
    found = split([data[at : at + size] for at in range(0, len(data), size)], pause=0.01)
    assert list(filter(None, found)) == [*filter(None, map(str.strip, lines)), "end"]
    assert len(found) == len(lines) + 1 or ending != "\n"


def test_a_secret_that_is_printed_in_two_halves_stays_one_line(monkeypatch):
    monkeypatch.setenv("API_TOKEN", "Zx81Qm77")
    assert split([b"is Zx81", b"", b"Qm77\n"], pause=9) == ["is Zx81Qm77"]


def test_a_line_that_is_being_redrawn_can_be_seen():
    folder, splitter = Folder.at("logs"), LineSplitter()
    writer = LogWriter(folder, "pod", 0, 1)
    assert splitter.feed(b"\r1/9\r2/9", 0) == splitter.feed(b"", 99) == []
    writer.show(splitter.redrawn())
    writer.flush(at_once=True)
    assert [line.text for line in LogReader(folder).unfinished()] == ["2/9"]


@pytest.mark.parametrize("count", [0, 1, 7, 130, 999])
def test_the_last_lines_are_read_without_the_others(count, monkeypatch):
    monkeypatch.setattr(segments, "_LOCAL_SEGMENT_BYTES", 3000)
    monkeypatch.setattr(segments, "_BLOCK_BYTES", 200)
    folder = Folder.at("logs")
    writers = [LogWriter(folder, "pod", rank, 1) for rank in (0, 1)]
    for number in range(300):
        writers[number % 3 == 0].write_timed([(number, str(number))])
    parsed, parse = [], segments.load_json
    monkeypatch.setattr(segments, "load_json", lambda text: parsed.append(text) or parse(text))
    reader = LogReader(folder)
    assert [int(line.text) for line in reader.last(count)] == list(range(max(300 - count, 0), 300))
    assert len(parsed) <= 2 * count
    writers[0].write(["more"])
    assert [line.text for line in reader.read()] == ["more"]
