"""URLs, on a loopback server that fails in each of the ways that real ones do."""

import collections
import gzip
import http.server
import itertools
import re
import threading
import zlib

import pytest
from stored_formats import FORMATS, numbers_in

import genloader as gl
from genloader.sources import TextLines
from genloader.sources.records import lines, remote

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
        span = server.has_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        self.send_response(206 if span else 200)
        self.send_header("ETag", str(zlib.crc32(data)))
        data = data[int(span[1]) : int(span[2]) + 1] if span else data
        if server.tells_sizes and (fault != "cut unannounced" or self.command == "HEAD"):
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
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
    assert len(source.items()) == (4 if has_ranges and suffix != "tar" else 1)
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


def test_a_bad_line_has_its_number(server):
    server.files["/a"] = FORMATS["jsonl"].encode(NUMBERS).replace(b"90", b"9o")
    with pytest.raises(ValueError, match="/a', line 91: "):
        epoch(FORMATS["jsonl"].source(f"{server.url}/a"))
