import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

import genloader as gl
from genloader.sources import VideoFolder
from genloader.sources.folders import videos

B_FRAMES = {"g": "12", "bf": "3", "x264-params": "b-adapt=0:scenecut=0"}
FORMATS = {
    "b_frames.mp4": ("libx264", B_FRAMES),
    "open_gop.mp4": ("libx264", B_FRAMES | {"x264-params": "b-adapt=0:scenecut=0:open-gop=1"}),
    "h264.mkv": ("libx264", B_FRAMES),
    "h264.avi": ("libx264", B_FRAMES),
    "h264.ts": ("libx264", B_FRAMES),
    "h264.flv": ("libx264", B_FRAMES),
    "hevc.mov": ("libx265", {}),
    "vp8.webm": ("libvpx", {"g": "12", "auto-alt-ref": "1"}),
    "vp9.webm": ("libvpx-vp9", {"g": "12", "deadline": "realtime"}),
    "mpeg4.avi": ("mpeg4", {"g": "12"}),
    "mpeg4_b_frames.avi": ("mpeg4", {"g": "12", "bf": "2"}),
    "mpeg2.mpg": ("mpeg2video", {"g": "12", "bf": "2"}),
    "wmv2.wmv": ("wmv2", {"g": "12"}),
}


def write_video(path, ticks=range(40), codec="libx264", options=B_FRAMES, turn=None, sound_s=0, **muxing):
    """A texture that slides. Each frame is shown at its tick, of which 25 make a second."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if codec == "libx265":  # That encoder can abort the process as it closes, so its 40 frames were written once.
        return shutil.copyfile(Path(__file__).parent / "written_by_peers/x265.mov", path)
    scene = np.random.default_rng(0).integers(0, 256, (8, 60, 3), "uint8").repeat(4, 0).repeat(4, 1)
    with av.open(str(path), "w", container_options=muxing) as container:
        stream = container.add_stream(codec, 25, dict(options))
        stream.height, stream.width = 32, 48
        if turn:
            stream.set_display_rotation(*turn[:1], hflip=turn[1])
        sound = container.add_stream("aac", 8000, layout="mono") if sound_s else None
        for number, tick in enumerate(ticks):
            frame = av.VideoFrame.from_ndarray(scene[:, 2 * number : 2 * number + 48].copy(), "rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_s), "float32"), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*sound.encode(silence), *sound.encode()])
    return path


def all_frames(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def every_clip(frames, length):
    return [frames[start : start + length] for start in range(len(frames) - length + 1)]


def only_error(folder, frames=4):
    source = VideoFolder(folder, frames, clips=10)
    with pytest.raises(ValueError, match=source.items()[0].path.name) as caught:
        list(source.generate(source.items()[0], None))
    return str(caught.value)


@pytest.mark.parametrize("name", FORMATS)
def test_every_clip_is_that_of_a_full_decode(name, tmp_path, read):
    expected = every_clip(all_frames(write_video(tmp_path / name, range(40), *FORMATS[name])), 5)
    np.testing.assert_array_equal(read(VideoFolder(tmp_path, 5, clips=36)), expected)


@pytest.mark.parametrize("name", ["b_frames.mp4", "open_gop.mp4", "h264.mkv", "h264.ts", "hevc.mov", "mpeg4.avi"])
def test_the_usual_formats_are_not_decoded_from_their_start(name, tmp_path, read, monkeypatch):
    write_video(tmp_path / name, range(40), *FORMATS[name])
    monkeypatch.delattr(videos, "_decoded_seconds")
    assert len(read(VideoFolder(tmp_path, 5, clips=12))) == 12


def test_frames_that_an_editor_has_hidden_stay_hidden(tmp_path, read):
    frames = all_frames(write_video(tmp_path / "a.mp4", range(-5, 35)))
    assert len(frames) == 35
    np.testing.assert_array_equal(read(VideoFolder(tmp_path, 5, clips=31)), every_clip(frames, 5))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_fps_takes_the_frame_on_show_at_a_variable_rate(name, tmp_path, read):
    frames = all_frames(write_video(tmp_path / name, [0, 1, 2, 3, 4, 5, 6, 14, 15, 19, 20, 21, 30]))
    first, last = read(VideoFolder(tmp_path, 4, fps=5, clips=2))
    np.testing.assert_array_equal(first, frames[[0, 5, 6, 8]])
    np.testing.assert_array_equal(last, frames[[8, 10, 11, 12]])


@pytest.mark.parametrize(("fps", "numbers"), [(None, [0, 1, 2, 2, 2]), (12.5, [0, 2, 2, 2, 2]), (50, [0, 0, 1, 1, 2])])
def test_a_short_video_repeats_its_last_frame(fps, numbers, tmp_path, read):
    frames = all_frames(write_video(tmp_path / "a.mp4", range(3)))
    np.testing.assert_array_equal(read(VideoFolder(tmp_path, 5, fps=fps)), [frames[numbers]])


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_a_phones_video_is_upright(quarters, is_mirrored, tmp_path, read):
    stored = all_frames(write_video(tmp_path / "a.mp4", range(2), turn=(90 * quarters, is_mirrored)))
    shown = np.rot90(stored, quarters, (1, 2))
    np.testing.assert_array_equal(read(VideoFolder(tmp_path, 2)), [shown[:, :, ::-1] if is_mirrored else shown])


def test_a_random_clip_may_start_at_any_frame(tmp_path):
    clips = every_clip(all_frames(write_video(tmp_path / "a.mp4", range(8))), 4)
    with gl.Batches(VideoFolder(tmp_path, 4), None, workers=0) as batches:
        assert {clip.tobytes() for _ in range(30) for clip in batches} == {clip.tobytes() for clip in clips}


@pytest.mark.parametrize(("clips", "length"), [(None, 2), (1, 2), (3, 6)])
def test_a_loader_knows_its_length_and_labels(clips, length, tmp_path):
    shutil.copytree(write_video(tmp_path / "jump/a.mp4").parent, tmp_path / "run")
    with gl.Batches(VideoFolder(tmp_path, 4, clips=clips), 1, shuffle=True, workers=0) as batches:
        assert len(batches) == length
        assert sorted(int(labels[0]) for _, labels in batches) == sorted([0, 1] * (length // 2))


def test_workers_give_the_same_random_clips(tmp_path):
    source = VideoFolder(write_video(tmp_path / "a.mp4").parent, 4)
    with gl.Batches(source, workers=0) as here, gl.Batches(source, workers=1) as there:
        np.testing.assert_array_equal(list(here), list(there))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_sound_may_outlast_the_pictures(name, tmp_path, read):
    frames = all_frames(write_video(tmp_path / name, range(5), sound_s=3))
    np.testing.assert_array_equal(read(VideoFolder(tmp_path, 5)), [frames])


@pytest.mark.parametrize("share", [0, 0.01, 0.6])
@pytest.mark.parametrize(
    ("name", "muxing"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})]
)
def test_a_truncated_file_is_named(name, muxing, share, tmp_path):
    data = (path := write_video(tmp_path / name, range(90), **muxing)).read_bytes()
    path.write_bytes(data[: int(share * len(data))])
    assert any(cause in only_error(tmp_path) for cause in ("truncated", "empty"))


def test_damaged_frames_are_not_painted_over(tmp_path):
    data = bytearray((path := write_video(tmp_path / "a.mp4")).read_bytes())
    data[len(data) // 3 : len(data) // 3 + 600] = bytes(600)
    path.write_bytes(data)
    assert "damaged" in only_error(tmp_path)


def test_a_title_in_another_encoding_does_not_matter(tmp_path):
    path = write_video(tmp_path / "a.mkv")
    frames, data = all_frames(path), path.read_bytes()
    assert b"Lavf" in data  # the name of the program that wrote it
    path.write_bytes(data.replace(b"Lavf", "Café".encode("latin-1")))
    assert np.array_equal(videos.read_clip(path, 4, None, 0), frames[:4])


def test_a_playlist_is_not_followed(tmp_path):
    write_video(tmp_path / "b.mp4")
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile b.mp4\n")
    assert "no video" in only_error(tmp_path)


def test_a_clip_over_the_limit_is_refused(tmp_path):
    write_video(tmp_path / "a.mp4", range(2))
    assert "over the limit" in only_error(tmp_path, frames=10**6)


def test_a_file_that_is_replaced_is_listed_again(tmp_path, read):
    source = VideoFolder(write_video(tmp_path / "a.mp4").parent, 3, clips=1)
    read(source)
    frames = all_frames(write_video(tmp_path / "a.mp4", range(3)))
    np.testing.assert_array_equal(read(source), [frames])


@pytest.mark.parametrize(("clips", "starts"), [(None, [18]), (2, [0, 36])])
def test_a_saved_preprocessor_reads_a_new_video(clips, starts, tmp_path):
    frames = all_frames(path := write_video(tmp_path / "videos/jump/a.mp4"))
    gl.Preprocessor(VideoFolder(tmp_path / "videos", 4, clips=clips)).save(tmp_path / "model")
    batch = gl.Preprocessor.load(tmp_path / "model")([path, path.read_bytes()])
    np.testing.assert_array_equal(batch, [frames[start : start + 4] for start in starts] * 2)


def test_a_plain_mp4_is_not_read_whole(tmp_path, read, monkeypatch):
    frames = all_frames(write_video(tmp_path / "a.mp4"))
    monkeypatch.delattr(videos, "_packet_index")
    np.testing.assert_array_equal(read(VideoFolder(tmp_path, 3, fps=5, clips=2)), frames[[[0, 5, 10], [29, 34, 39]]])


@pytest.mark.parametrize(
    ("ticks", "muxing"),
    [
        ([*range(38), 45, 50], {}),
        (range(7, 47), {}),
        (range(40), {"movflags": "frag_keyframe"}),
        (range(40), {"use_editlist": "0"}),
    ],
)
def test_an_mp4_whose_header_could_mislead_gives_the_right_clips(ticks, muxing, tmp_path, read):
    frames = all_frames(write_video(tmp_path / "a.mp4", ticks, **muxing))
    np.testing.assert_array_equal(read(VideoFolder(tmp_path, 5, clips=36)), every_clip(frames, 5))
