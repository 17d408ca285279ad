"""URLs, on a loopback server that fails in each of the ways that real ones do."""

import collections
import gzip
import http.server
import io
import itertools
import json
import re
import threading
import time
import traceback
import zipfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from stored_formats import CUT_WHEN_STREAMED, FORMATS, numbers_in

import genloader as gl
from genloader.sources import Parquet, TextLines
from genloader.sources.records import arrow, lines, remote

pytest.importorskip("aiohttp", reason="needs aiohttp, from the extra `remote`")

NUMBERS = list(range(100))
FAULTS = "busy", "hang up", "cut", "cut unannounced"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        fault, data = server.fault_of(self), server.files.get(path)
        if path.endswith("/"):
            names = {re.match("[^/]*/?", name[len(path) :])[0] for name in server.files if name.startswith(path)}
            data = "".join(f'<a href="{name}">' for name in names).encode()
        if fault == "hang up":
            return
        if fault == "busy" or data is None or self.headers["Token"] != server.token:
            return self.send_error(503 if fault == "busy" else 404 if data is None else 403)
        if fault == "silent":
            return time.sleep(0.3)
        if fault == "too many":
            self.send_response(429)
            self.send_header("Retry-After", "1")
            return self.end_headers()
        is_encoded = server.is_stored_encoded
        if server.compresses and "gzip" in self.headers.get("Accept-Encoding", ""):
            data, is_encoded = gzip.compress(data, mtime=0), True
        span = server.has_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        self.send_response(206 if span else 200)
        self.send_header("ETag", str(zlib.crc32(data)))
        if is_encoded:
            self.send_header("Content-Encoding", "gzip")
        data = data[int(span[1]) : int(span[2]) + 1] if span else data
        if server.tells_sizes and (fault != "cut unannounced" or self.command == "HEAD"):
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            server.sent += len(data)
            self.wfile.write(data[: len(data) // 2] if fault else data)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(remote, "WAITS_S", [0] * len(remote.WAITS_S))
    monkeypatch.setattr(lines, "LEAST_PIECE_BYTES", 256)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.url, server.token = {}, f"http://127.0.0.1:{server.server_port}", None
        server.has_ranges, server.tells_sizes, server.fault_of = True, True, lambda request: None
        server.compresses, server.is_stored_encoded, server.sent = False, False, 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def in_turn(*faults):
    """Each different request meets these in turn, again and again."""
    turns = collections.defaultdict(lambda: itertools.cycle(faults))
    return lambda request: next(turns[request.command, request.path, request.headers["Range"]])


def epoch(source, **options):
    with gl.Batches(source, **{"workers": 0, **options}) as batches:
        return numbers_in(batches)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_server_that_fails_now_and_then_changes_nothing(server, suffix, has_ranges):
    server.files["/a"], server.has_ranges = FORMATS[suffix].encode(NUMBERS), has_ranges
    expected = epoch(source := FORMATS[suffix].source(f"{server.url}/a"), shuffle=True)
    assert len(source.items()) == (4 if has_ranges and suffix in CUT_WHEN_STREAMED else 1)
    assert sorted(expected) == NUMBERS
    server.fault_of = in_turn(*FAULTS, None)
    assert epoch(FORMATS[suffix].source(f"{server.url}/a"), shuffle=True) == expected


def test_workers_read_compressed_files_with_the_options(server):
    server.files = {f"/{n}.txt.gz": gzip.compress(FORMATS["txt"].encode(NUMBERS)) for n in range(2)}
    server.token, url = "yes", f"{server.url}/{{0..1}}.txt.gz?a=b"
    with pytest.raises(PermissionError, match="status 403"):
        TextLines(url)
    server.fault_of = in_turn("cut", None)
    assert epoch(TextLines(url, storage_options={"headers": {"Token": "yes"}}), workers=1) == NUMBERS * 2


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_read_that_keeps_failing_is_an_error_and_not_the_end(server, suffix, has_ranges):
    server.files["/a"], server.has_ranges = FORMATS[suffix].encode(NUMBERS), has_ranges
    batches = gl.Batches(FORMATS[suffix].source(f"{server.url}/a"), workers=0)
    server.fault_of = in_turn("cut unannounced")
    with pytest.raises(ConnectionError, match="/a' could not be read in 6 tries"):
        list(batches)


def test_a_busy_server_is_not_taken_for_a_missing_file(server):
    requests = []
    server.fault_of = requests.append
    with pytest.raises(FileNotFoundError, match="There is no file"):
        TextLines(f"{server.url}/a")
    assert len(requests) == 2  # HEAD and GET
    server.fault_of = in_turn("busy")
    with pytest.raises(ConnectionError, match="503"):
        TextLines(f"{server.url}/a")


def test_a_glob_loses_no_folder_to_a_failure(server):
    server.files = {f"/data/{n}/a.txt": b"%d" % n for n in range(3)}
    faults = iter(["hang up"] * 4)
    server.fault_of = lambda request: next(faults, None) if request.path == "/data/1/" else None
    assert [item.path for item in TextLines(f"{server.url}/data/*/*.txt").items()] == [
        server.url + p for p in server.files
    ]
    faults = itertools.repeat("hang up")
    with pytest.raises(ConnectionError):
        TextLines(f"{server.url}/data/*/*.txt")


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_server_that_tells_no_sizes(server, suffix):
    server.files["/a"], server.tells_sizes = FORMATS[suffix].encode(NUMBERS), False
    assert epoch(FORMATS[suffix].source(f"{server.url}/a")) == NUMBERS


def test_the_cache_notices_a_change_on_the_server(server, tmp_path):
    for numbers in [1, 2], [2, 1]:
        server.files["/a"] = FORMATS["txt"].encode(numbers)
        assert epoch(gl.cache(TextLines(f"{server.url}/a"), tmp_path)) == numbers


@pytest.mark.parametrize(("name", "is_stored_encoded"), [("a.txt", False), ("a.txt", True), ("a.txt.gz", True)])
def test_content_encoding_is_undone_once(server, name, is_stored_encoded):
    data = FORMATS["txt"].encode(NUMBERS)
    server.files[f"/{name}"] = gzip.compress(data) if is_stored_encoded else data
    server.is_stored_encoded, server.compresses = is_stored_encoded, not is_stored_encoded
    assert epoch(TextLines(f"{server.url}/{name}")) == NUMBERS


def test_retry_after_is_waited_for(server):
    server.files["/a"], until = b"1", time.monotonic() + 0.9
    server.fault_of = lambda request: "too many" if time.monotonic() < until else None
    assert epoch(TextLines(f"{server.url}/a")) == [1]


def test_a_silent_server_is_given_up_on(server, monkeypatch):
    monkeypatch.setattr(remote, "SILENCE_S", 0.02)
    server.files["/a"], server.fault_of = b"1", in_turn("silent")
    with pytest.raises(ConnectionError, match="Timeout"):
        TextLines(f"{server.url}/a")


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("fault", ["outage", "refusal", "replacement"])
def test_what_is_no_fault_of_the_data_is_never_skipped(server, suffix, fault):
    server.files["/a"] = FORMATS[suffix].encode(NUMBERS)
    with gl.Batches(FORMATS[suffix].source(f"{server.url}/a"), workers=0, on_error="skip") as batches:
        server.fault_of = in_turn("busy" if fault == "outage" else None)
        server.token = "renewed" if fault == "refusal" else None
        server.files["/a"] = FORMATS[suffix].encode(NUMBERS[::-1])
        with pytest.raises((OSError, ValueError), match=r"in 6 tries|status 403|has changed"):
            list(batches)


SIGNED = [
    "http://ann:{secret}@{host}/a?id=1",
    "http://{host}/a?X-Amz-Date={secret}&id=1&X-Amz-Signature={secret}",
    "http://{host}/a?id=1&sv=1&se={secret}&sig={secret}",
    "http://{host}/a?Expires={secret}&Signature={secret}&id=1",
]


@pytest.mark.parametrize("url", SIGNED)
def test_a_secret_is_sent_but_never_shown(server, url):
    server.files["/a"], requests = b"\xff\n", []
    server.fault_of = lambda request: requests.append(request.headers["Authorization"] or "made-up" in request.path)
    source = TextLines(url.format(host=server.url.removeprefix("http://"), secret="made-up"))
    shown = [repr(vars(source)["paths"]), repr(source), repr(source.items())]
    for fault_of in [server.fault_of, in_turn("busy")]:
        server.fault_of = fault_of
        with pytest.raises((ValueError, ConnectionError), match=r"/a\?id=1") as caught:
            epoch(source)
        shown += traceback.format_exception(caught.value)
    assert requests and all(requests)
    assert "made-up" not in "".join(shown)


@pytest.mark.parametrize("url", SIGNED)
def test_a_renewed_secret_breaks_no_state_or_cache(server, url, tmp_path, stream):
    def loader(secret, name="id=1"):
        signed = url.format(host=server.url.removeprefix("http://"), secret=secret).replace("id=1", name)
        return gl.Batches(gl.cache(TextLines(signed, stream=stream), tmp_path), 60, workers=0)

    server.files["/a"] = FORMATS["txt"].encode(NUMBERS)
    with loader("old") as before:
        state, _ = (before.state_dict() for _ in before)
    stored = set(tmp_path.rglob("*"))
    with loader("new") as after:
        after.load_state_dict(state)
        assert numbers_in(after) == NUMBERS[60:]
    assert set(tmp_path.rglob("*")) == stored
    with loader("new", "id=2") as other, pytest.raises(ValueError, match="another loader"):
        other.load_state_dict(state)


def test_a_password_serves_the_files_that_a_glob_finds(server):
    server.files, passwords = {f"/data/{n}.txt": b"%d" % n for n in range(2)}, []
    server.fault_of = lambda request: passwords.append(request.headers["Authorization"])
    assert epoch(TextLines(server.url.replace("//", "//ann:made-up@") + "/data/*.txt")) == [0, 1]
    assert passwords and all(passwords)


def test_a_password_is_not_sent_for_another_url(server):
    server.files, passwords = {"/a": b"1", "/ab": b"2"}, {}
    server.fault_of = lambda request: passwords.update({request.path: bool(request.headers["Authorization"])})
    assert epoch(TextLines([server.url.replace("//", "//ann:made-up@") + "/a", f"{server.url}/ab"])) == [1, 2]
    assert passwords == {"/a": True, "/ab": False}


def test_a_signature_serves_the_files_within_an_archive(server):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("1.txt", "1")
    server.files["/a.zip"], paths = file.getvalue(), set()
    server.fault_of = lambda request: paths.add(request.path)
    source = TextLines(f"zip://*.txt::{server.url}/a.zip?sig=made-up")
    assert (epoch(source), paths) == ([1], {"/a.zip?sig=made-up"})
    assert "made-up" not in repr(source.items())


def test_a_config_that_fails_does_not_show_a_secret(server, write):
    config = {"source": {"type": "text_lines", "paths": f"{server.url}/none?sig=made-up"}}
    with pytest.raises((gl.ConfigError, FileNotFoundError), match="There is no file") as caught:
        gl.Batches.from_config(write("a.json", json.dumps(config)))
    assert "made-up" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("suffix", FORMATS)
def test_without_streaming_a_url_is_downloaded_once(server, suffix):
    server.files["/a"] = FORMATS[suffix].encode(NUMBERS)
    source = FORMATS[suffix].source(f"{server.url}/a", stream=False)
    assert sorted(epoch(source, shuffle=True)) == NUMBERS
    server.sent = 0
    assert epoch(source) == NUMBERS
    assert server.sent < 10  # One byte tells whether the server has ranges.


@pytest.mark.parametrize(("group", "most_held"), [(5000, 2**23), (100_000, 2**10)])
def test_an_epoch_downloads_a_parquet_file_about_once(server, monkeypatch, group, most_held):
    monkeypatch.setattr(arrow, "_MOST_HELD_BYTES", most_held)
    table = pa.table({f"c{n}": np.random.default_rng(n).random(100_000, "float32") for n in range(4)})
    pq.write_table(table, file := io.BytesIO(), row_group_size=group)
    server.files["/a"] = file.getvalue()
    with gl.Batches(Parquet(f"{server.url}/a"), 4096, workers=0) as batches:
        server.sent = 0
        assert sum(len(batch["c0"]) for batch in batches) == len(table)
    assert server.sent < 1.2 * len(server.files["/a"])


def test_a_bad_line_has_its_number(server):
    server.files["/a"] = FORMATS["jsonl"].encode(NUMBERS).replace(b"90", b"9o")
    with pytest.raises(ValueError, match="/a', line 91: "):
        epoch(FORMATS["jsonl"].source(f"{server.url}/a"))
