import gzip
import io
import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

import genloader as gl
from genloader import transforms as T
from genloader.sources import Arrays, AudioFolder, ImageFolder, TarShards
from genloader.sources.records import tar_shards

INT, TEXT = gl.Field((), "int64"), gl.Field((), "string")


def tar(*members, form=tarfile.PAX_FORMAT):
    """Each is a name with its bytes, or with the attributes of its header."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=form) as archive:
        for name, content in members:
            info, data = tarfile.TarInfo(name), content if isinstance(content, bytes) else b""
            for attribute, value in ({"size": len(data)} if isinstance(content, bytes) else content).items():
                setattr(info, attribute, value)
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def pairs(*numbers):
    return [member for n in numbers for member in ((f"{n}.cls", b"%d" % n), (f"{n}.txt", b"x" * n))]


def skipping(source):
    with gl.Batches(source, None, workers=0, on_error="skip") as samples, pytest.warns(gl.GenloaderWarning):
        return list(samples), [skipped[1] for skipped in samples.skipped]


def test_a_shard_that_webdataset_wrote(write):
    path = Path(__file__).with_name("written_by_peers") / "webdataset.tar.gz"
    for source in TarShards(path), TarShards(write("plain name.tar", path.read_bytes())):
        assert source.signature == {"cls": INT, "json": TEXT, "png": TEXT, "seg.png": TEXT, "__key__": TEXT}
        (batch,) = gl.Batches(source.pipe(T.DecodeImage(field="png")), workers=0)
        assert batch["__key__"].tolist() == [f"v1.0/é{n}".encode() for n in range(3)]
        assert (batch["cls"].tolist(), batch["png"][2, 0, 0].tolist()) == ([0, 1, 2], [2, 4, 6])
        assert [(type(text), text) for text in batch["json"]][1] == (bytes, b'{"n": 1}')


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_shard_as_tar_makes_it_of_a_folder(write, read, form):
    key = "./" + "long " * 40
    clutter = [(".", {"type": tarfile.DIRTYPE}), ("README", b""), ("__meta__/a.json", b""), ("__MACOSX/b.c", b"")]
    files = [(f"{key}.JPG", b"1"), ("./._a.cls", b""), (f"{key}.cls", b"7\r\n"), ("b.jpg", b""), ("b.cls", b"-1")]
    path = write("a.tar", tar(*clutter, *files, ("b.more", b""), form=form))
    assert read(TarShards(path)) == [{"jpg": b"1", "cls": 7, "__key__": key}, {"jpg": b"", "cls": -1, "__key__": "b"}]


def test_columns_shape_the_sample(write, read, told):
    path = write("a.tar", tar(("a.jpg", b"j"), ("a.cls", b"0"), ("b.cls", b"1"), ("b.png", b"p")))
    assert read(TarShards(path, ["jpg;png", "cls"])) == [(b"j", 0), (b"p", 1)]
    assert read(TarShards(path, [{"name": "__key__"}])) == [{"name": "a"}, {"name": "b"}]
    assert told(TarShards(path, ["png"]))[1] == b"p"
    for columns, words in (["jpeg"], "no 'jpeg', only .*'jpg'"), ([["cls"]], "members are files"), ("jpg", "a list"):
        with pytest.raises(ValueError, match=words):
            TarShards(path, columns)


def test_a_bad_sample_is_named_and_costs_only_itself(write, monkeypatch, stream):
    monkeypatch.setattr(tar_shards, "MAX_MEMBER_BYTES", 100)
    bad = {
        "the sample 'a' has no 'txt', only ['cls']": [("a.cls", b"1")],
        "member 'b.cls' must hold a whole number, but has b'cat'": [("b.cls", b"cat"), ("b.txt", b"")],
        "'c.txt' is there twice": [("c.cls", b"1"), ("c.txt", b""), ("c.txt", b"")],
        "'d.txt' is a link": [("d.cls", b"1"), ("d.txt", {"type": tarfile.LNKTYPE, "linkname": "0.txt"})],
        "'e.txt' is over the limit of 100 bytes": [("e.cls", b"1"), ("e.txt", bytes(101))],
    }
    members = [member for n, some in enumerate(bad.values()) for member in [*pairs(n), *some]]
    samples, reasons = skipping(TarShards(write("a.tar", tar(*members)), stream=stream))
    assert [sample["cls"] for sample in samples] == list(range(5))
    assert [f"a.tar': {words}" in reason for words, reason in zip(bad, reasons, strict=True)] == [True] * 5


def test_names_with_a_dot_do_not_make_one_sample_of_the_whole_shard(write, monkeypatch):
    path = write("a.tar", tar(*((f"cat.{n}.jpg", b"") for n in range(4))))
    with pytest.raises(ValueError, match=r"no 'jpg', only .*'0.jpg'.* ends at the first dot"):
        TarShards(path, ["jpg"])
    monkeypatch.setattr(tar_shards, "MAX_SAMPLE_MEMBERS", 3)
    with pytest.raises(ValueError, match=r"a.tar': the sample 'cat' is over the limit of 3 files.* first dot"):
        TarShards(path)


def test_names_and_links_never_reach_the_file_system(write, tmp_path):
    beside = write("beside.txt", "not in the shard")
    link = {"type": tarfile.SYMTYPE, "linkname": str(beside)}
    path = write("in/a.tar", tar(("../up.txt", b"1"), (f"{tmp_path}/root.txt", b"2"), ("link.txt", link)))
    samples, reasons = skipping(TarShards(path, ["txt", "__key__"]))
    assert (samples, len(reasons)) == ([(b"1", b"../up"), (b"2", f"{tmp_path}/root".encode())], 1)
    assert sorted(one.name for one in tmp_path.rglob("*")) == ["a.tar", "beside.txt", "in"]


@pytest.mark.parametrize("name", ["b.tar", "b.tgz"])
def test_a_shard_that_is_cut_anywhere_is_an_error(write, name, stream):
    whole, first = tar(*pairs(1, 2, 3)), write("a.tar", tar(*pairs(9)))
    for size in [*range(0, 12 * 512 + 1, 256), 12 * 512 + 511]:
        path = write(name, whole[:size] if name == "b.tar" else gzip.compress(whole[:size]))
        samples, (reason,) = skipping(TarShards([first, path], ["cls", "txt"], stream=stream))
        assert [label for label, _ in samples] == [9, 1, 2, 3][: 1 + (size + 256) // 2048], size
        assert f"{name}': it is truncated or damaged" in reason


def test_damage_is_noticed(write, read):
    whole = tar(*pairs(1, 2))
    with pytest.raises(ValueError, match=r"at or after '1.txt' \(a header is invalid"):
        read(TarShards(write("a.tar", whole.replace(b"2.cls", b"3.cls"))))
    with pytest.raises(ValueError, match="CRC check failed"):
        read(TarShards(write("a.tar.gz", gzip.compress(whole, 0).replace(b"xx", b"xy"))))
    with pytest.raises(ValueError, match="not a tar file"):
        TarShards(write("a.tar", "text " * 200))
    with pytest.raises(ValueError, match="has no sample"):
        TarShards(write("a.tar", tar()))


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
@pytest.mark.parametrize("before", [[], pairs(1)], ids=["first", "later"])
def test_a_header_over_the_limit_is_refused(write, read, form, before):
    with pytest.raises(ValueError, match="header is over the limit of 1,048,576"):
        read(TarShards(write("a.tar", tar(*before, ("a" * 2**21, b""), form=form))))


def test_the_limit_is_for_all_the_headers_of_one_member(write, read):
    half = tarfile.TarInfo.create_pax_global_header({"comment": "a" * 2**19})
    assert read(TarShards(write("a.tar", half + tar(*pairs(1)) + half + tar(*pairs(2))), ["cls"])) == [1, 2]
    with pytest.raises(ValueError, match="header is over the limit"):
        TarShards(write("b.tar", half * 3 + tar(*pairs(1))))


def test_joined_shards_are_read_to_the_end(write, read):
    path = write("a.tar", tar() + tar(*pairs(1)) + tar() + tar(*pairs(2, 3)))
    assert read(TarShards(path, ["cls"])) == [1, 2, 3]


def shard_of(folder, write, extension):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return TarShards(write("a.tar", tar(*((f"{n}.{extension}", path.read_bytes()) for n, path in enumerate(files)))))


@pytest.mark.parametrize("min_size", [None, 9])
def test_images_are_decoded_as_in_a_folder(tmp_path, write, read, min_size):
    (folder := tmp_path / "images").mkdir()
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 24, 3), "uint8"))
    (turned := Image.Exif())[274] = 6
    image.save(folder / "turned.jpg", exif=turned)
    for name, mode in {
        "a.jpg": "RGB",
        "b.jpg": "CMYK",
        "c.png": "P",
        "d.webp": "RGBA",
        "e.bmp": "1",
        "f.tif": "L",
    }.items():
        image.convert(mode).save(folder / name)
    decoded = shard_of(folder, write, "img").pipe(T.DecodeImage(min_size=min_size))
    assert decoded.signature["img"].meta == ImageFolder(folder).signature.meta
    np.testing.assert_equal([sample["img"] for sample in read(decoded)], read(ImageFolder(folder, min_size=min_size)))


@pytest.mark.parametrize("rate", [None, 4000])
def test_sounds_are_decoded_as_in_a_folder(tmp_path, write, read, rate):
    (folder := tmp_path / "sounds").mkdir()
    for suffix in "wav", "flac", "ogg", "mp3":
        soundfile.write(folder / f"a.{suffix}", np.random.default_rng(0).uniform(-0.5, 0.5, (2000, 2)), 8000)
    write("sounds/joined.wav", (folder / "a.wav").read_bytes() * 2)
    decoded = shard_of(folder, write, "wav").pipe(T.DecodeAudio(rate))
    assert decoded.signature["wav"].meta == {"sample_rate": rate or 8000}
    np.testing.assert_equal([sample["wav"] for sample in read(decoded)], read(AudioFolder(folder, rate)))


def test_a_file_that_does_not_decode_is_named_and_costs_only_itself(write):
    def wav(rate):
        soundfile.write(file := io.BytesIO(), np.zeros(99), rate, format="WAV")
        return file.getvalue()

    Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "JPEG")
    jpeg, sound = file.getvalue(), wav(8000)
    rows = (jpeg, sound), (jpeg[:-40], sound), (jpeg, sound[:-9]), (jpeg, wav(4000)), (jpeg, b""), (jpeg, sound)
    path = write(
        "a.tar", tar(*((f"{n}.{end}", data) for n, row in enumerate(rows) for end, data in zip(["jpg", "wav"], row)))
    )
    samples, reasons = skipping(TarShards(path).pipe(T.DecodeImage(), T.DecodeAudio(field="wav")))
    assert [sample["__key__"] for sample in samples] == [b"0", b"5"]
    causes = "'1.jpg': the image is truncated", "'2.wav': the file is truncated", "'3.wav': it is at 4000", "'4.wav': "
    assert [f"a.tar', member {cause}" in reason for cause, reason in zip(causes, reasons, strict=True)] == [True] * 4


def test_members_pass_through_a_cache(write, tmp_path):
    source = gl.cache(TarShards(write("a.tar", tar(*pairs(1, 2))), ["txt"]), tmp_path / "cache")
    with gl.Batches(source, workers=0) as batches:
        assert [batch.tolist() for _ in range(2) for batch in batches] == [[b"x", b"xx"]] * 2


def test_decoding_after_other_sources():
    Image.new("L", (2, 2), 5).save(file := io.BytesIO(), "PNG")
    source = Arrays(np.array([file.getvalue(), b"junk", file.getvalue()], object), np.arange(3))
    assert len(gl.Batches(source.pipe(T.DecodeImage()), 1)) == 3
    samples, (reason,) = skipping(source.pipe(T.DecodeImage()))
    assert [(image.max(), number) for image, number in samples] == [(5, 0), (5, 2)]
    assert "sample[0]: the file is truncated or damaged" in reason
    with pytest.raises(gl.SignatureError, match="needs a file's bytes"):
        source.pipe(T.DecodeImage(field=1))
    with pytest.raises(gl.SignatureError, match="Pass sample_rate="):
        source.pipe(T.DecodeAudio())
