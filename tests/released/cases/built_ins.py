"""Every built-in source and transform, with its defaults and with each of its arguments."""

import os
from functools import partial as call

import numpy as np
from released import inputs
from released import user_code as user
from released.cases.case import Case, Tolerance
from released.user_datasets import Drawing, Reshuffling

import genloader as gl
from genloader import sources as S
from genloader import transforms as T

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks PyPI for the newest version

SUMS = Tolerance()  # the last bits of sums, powers and FFTs vary with the processor
RESAMPLED = Tolerance(floats=1e-4)  # soxr filters in float32, with whatever vector instructions there are
INTERPOLATED = Tolerance(pixels=1)  # OpenCV's code for each processor rounds in its own way
# Before 4.12, OpenCV warps on a grid of 1/32 pixel. That shows most beside a fill, and can tip a mask's nearest pixel.
WARPED, WARPED_WITH_FILL = Tolerance(pixels=1, masks=0.01), Tolerance(pixels=5, masks=0.01)

OPTIONS = {"batch_size": 3, "workers": 0, "shuffle": True, "seed": 1}


def source(built_in, tolerance=None):
    return Case(built_in, OPTIONS, tolerance, built_in)


def transform(base, built_in, tolerance=None):
    return Case(lambda: base().pipe(built_in()), OPTIONS, tolerance, built_in)


def batch_transform(base, built_in, tolerance=None):
    return Case(base, {**OPTIONS, "batch_transforms": [built_in()]}, tolerance, built_in)


def stacked(make, *arguments):
    return np.stack([make(number, *arguments) for number in range(4)])


def scenes():
    """The image is not the first field, so that `field=` matters."""
    boxes = stacked(lambda n: np.array([[1, 2, 6 + n, 7], [n, 0, n + 2, 3]]))
    points = stacked(lambda n: np.array([[n + 0.5, 2], [7, n]], "float32"))
    fields = {"image": stacked(inputs.image), "mask": stacked(inputs.mask), "boxes": boxes, "points": points}
    return S.Arrays({"number": np.arange(4), **fields})


def second(make, *arguments):
    return lambda: S.Arrays(np.arange(4), stacked(make, *arguments))


def waveform(number, *shape):
    return (inputs.noise(number, *shape) / 2**15).astype("float32")


def labelled():
    return S.Arrays(stacked(inputs.image), np.eye(4, dtype="float32"))


def labelled_twice():
    return S.Arrays(np.eye(4, dtype="float32"), stacked(inputs.image), np.eye(4, dtype="float32")[::-1])


def spectrograms():
    return S.Arrays(stacked(waveform, 20, 8))


def steps():
    return S.Arrays(np.arange(4), stacked(inputs.noise, 11, 2), stacked(inputs.noise, 11))


def pipeline(*steps):
    steps = [{"__class_fullname__": name, **arguments} for name, arguments in steps]
    return {"__class_fullname__": "Compose", "p": 1.0, "transforms": steps}


images, sounds, signals = call(S.ImageFolder, "images"), call(S.AudioFolder, "sounds"), call(S.SignalFolder, "signals")
reads, sites = call(S.Sequences, "reads.fasta"), call(S.Sequences, "sites.csv")
objects = call(S.Coco, "coco.json", "scenes")
SCENE = {"field": "image", "mask": "mask", "boxes": "boxes", "keypoints": "points", "aligned": []}
MEL = {"n_mels": 10, "n_fft": 128, "hop_length": 50, "win_length": 100, "window": "hamming", "fmin": 100, "fmax": 3500}
STATISTICS = ["mean", "std", "var", "min", "max", "range", "median", "iqr", "rms", "skew", "kurtosis", "zero_crossings"]
FLIP, CROP = ("HorizontalFlip", {"p": 0.5}), ("RandomCrop", {"height": 5, "width": 6, "p": 1.0})

SOURCES = {
    "Arrays": source(call(S.Arrays, inputs.noise(0, 5, 3))),
    "Arrays, nested": source(
        call(S.Arrays, {"text": ["a", "é", ""], "ragged": [[1], [2, 3], [4, 5, 6]]}, np.array([0.5, 1, 2], "float32"))
    ),
    "AudioFolder": source(sounds),
    "AudioFolder, arguments": source(call(sounds, 4000, class_names=["yes", "maybe", "no"]), RESAMPLED),
    "Coco": source(objects),
    "Coco, arguments": source(call(objects, class_names=["ant", "cat", "dog"])),
    "MaskFolder": source(call(S.MaskFolder, "scenes", "masks")),
    "MaskFolder, arguments": source(call(S.MaskFolder, "scenes", "masks", pad=255)),
    "FromGenerator": source(call(S.FromGenerator, user.serial, user.ROW)),
    "FromGenerator, arguments": source(
        call(S.FromGenerator, user.per_item, user.ROW, (5,), [3, 1, 2], kwargs={"step": 2})
    ),
    "FromIndexable": source(call(S.FromIndexable, [{"n": n, "other": None} for n in range(7)], {"n": user.NUMBER})),
    "FromIndexable, generators": source(call(S.FromIndexable, Drawing(), user.NUMBER)),
    "FromPyDataset": source(call(S.FromPyDataset, Reshuffling(), user.NUMBER)),
    "ImageFolder": source(images),
    "ImageFolder, arguments": source(call(images, class_names=["dog", "cat"])),
    "ImageFolder, no labels": source(call(images, class_names=[])),
    "ImageFolder, min_size": source(call(images, min_size=3)),
    "TimeSeries": source(call(S.TimeSeries, inputs.noise(0, 12, 3), 4)),
    "TimeSeries, arguments": source(
        call(S.TimeSeries, inputs.noise(0, 20, 3), 3, 2, [1, 3], columns=[2, 0], targets=1, group=np.arange(20) // 11)
    ),
    "Manifest": source(call(S.Manifest, "photos.csv")),
    "Manifest, arguments": source(
        call(
            S.Manifest,
            "clips.csv",
            columns=[{"sound": "audio", "place": ["x", "y"]}, "speaker"],
            kinds={"speaker": "label"},
            sample_rate=4000,
            class_names=["é", "b"],
            encoding="cp1252",
        ),
        RESAMPLED,
    ),
    "Manifest, quotes and dtype": source(call(S.Manifest, "photos.csv", quotes=False, dtype="float64")),
    "Manifest, root, templates and header": source(
        call(
            S.Manifest,
            "ids.txt",
            root="masks",
            path_templates={"id": "{}.png"},
            header=["id", "tags"],
            kinds={"tags": "multi_label"},
        )
    ),
    "Sequences, quotes": source(call(sites, quotes=False)),
    "SignalFolder, quotes, empty_rows and dtype": source(
        call(signals, quotes=True, empty_rows="gaps", dtype="float64")
    ),
    "Sequences": source(reads),
    "Sequences, table": source(sites),
    "Sequences, streamed": source(call(S.Sequences, "reads.fastq.gz", stream=True)),
    "Sequences, arguments": source(
        call(
            S.Sequences,
            "other.csv",
            sequence_column="dna",
            label_column="kind",
            class_names=["é", "b"],
            encoding="cp1252",
        )
    ),
    "SignalFolder": source(signals),
    "SignalFolder, arguments": source(
        call(
            S.SignalFolder,
            "gaps",
            ["é", "x"],
            sample_rate=50,
            missing=-1,
            class_names=["walk", "run"],
            encoding="cp1252",
        )
    ),
}

REACH, LINE = {"storage_options": {"anon": True}, "stream": True}, {"n": user.NUMBER, "t": gl.Field((), "string")}
shard = call(S.TarShards, "shard.tar", stream=True)

STORED = {
    "TextLines": source(call(S.TextLines, "rows.jsonl", stream=True)),
    "TextLines, arguments": source(call(S.TextLines, ["other.csv", "reads.f*"], encoding="cp1252", **REACH)),
    "JsonLines": source(call(S.JsonLines, "rows.jsonl", LINE, stream=True)),
    "JsonLines, arguments": source(call(S.JsonLines, "rows.jsonl", LINE, encoding="latin-1", **REACH)),
    "Parquet": source(call(S.Parquet, "rows.parquet", missing="", stream=True)),
    "Parquet, arguments": source(call(S.Parquet, "rows.parquet", ["tokens", ["label"]], dtype="float64", **REACH)),
    "TarShards": source(shard),
    "TarShards, arguments": source(call(shard, ["png", "cls"], **REACH)),
    "DecodeImage": transform(shard, call(T.DecodeImage)),
    "DecodeImage, arguments": transform(call(shard, ["cls", "png"]), call(T.DecodeImage, min_size=3, field=1)),
    "DecodeAudio": transform(call(shard, ["wav"]), call(T.DecodeAudio)),
    "DecodeAudio, arguments": transform(call(shard, ["cls", "wav"]), call(T.DecodeAudio, 4000, field=1), RESAMPLED),
}

IMAGES = {
    "Albumentations": transform(images, call(T.Albumentations, pipeline(FLIP))),
    "Albumentations, arguments": transform(
        scenes, call(T.Albumentations, pipeline(CROP, FLIP), shape=(5, 6, 3), dtype="int16", swap=[], **SCENE), SUMS
    ),
    "CenterCrop": transform(images, call(T.CenterCrop, 5)),
    "CenterCrop, arguments": transform(scenes, call(T.CenterCrop, (5, 6), **SCENE), SUMS),
    "ColorJitter": transform(images, call(T.ColorJitter), INTERPOLATED),
    "ColorJitter, arguments": transform(
        second(inputs.image), call(T.ColorJitter, 0.3, 0.4, 0.5, 0.1, p=0.7, field=1), INTERPOLATED
    ),
    "ConvertBoxes": transform(objects, call(T.ConvertBoxes, "xyxy", "center_xywh")),
    "ConvertBoxes, arguments": transform(
        scenes, call(T.ConvertBoxes, "xyxy", "rel_yxyx", boxes="boxes", field="image")
    ),
    "FilterBoxes": transform(objects, call(T.FilterBoxes)),
    "FilterBoxes, arguments": transform(scenes, call(T.FilterBoxes, 3, boxes="boxes", aligned=["points"])),
    "GaussianBlur": transform(images, call(T.GaussianBlur), INTERPOLATED),
    "GaussianBlur, arguments": transform(
        second(inputs.image), call(T.GaussianBlur, (1, 3), p=0.7, field=1), INTERPOLATED
    ),
    "Normalize": transform(images, call(T.Normalize), SUMS),
    "Normalize, arguments": transform(second(inputs.image), call(T.Normalize, [0.4, 0.5, 0.6], 0.2, field=1), SUMS),
    "Normalize, pad": transform(images, call(T.Normalize, pad=-1), SUMS),
    "RandomAffine": transform(images, call(T.RandomAffine), WARPED),
    "RandomAffine, arguments": transform(
        scenes,
        call(T.RandomAffine, 25, translate=0.2, scale=(0.8, 1.2), shear=10, fill=90, p=0.8, **SCENE),
        WARPED_WITH_FILL,
    ),
    "RandomCrop": transform(images, call(T.RandomCrop, 8)),
    "RandomCrop, arguments": transform(scenes, call(T.RandomCrop, (5, 11), (2, 1), fill=9, **SCENE), SUMS),
    "RandomErasing": transform(images, call(T.RandomErasing)),
    "RandomErasing, arguments": transform(
        second(inputs.image), call(T.RandomErasing, scale=(0.2, 0.5), ratio=(0.5, 2), fill=7, p=0.8, field=1)
    ),
    "RandomFlip": transform(images, call(T.RandomFlip)),
    "RandomFlip, arguments": transform(scenes, call(T.RandomFlip, "vertical", p=0.7, swap=[], **SCENE), SUMS),
    "RandomResizedCrop": transform(images, call(T.RandomResizedCrop, 6), INTERPOLATED),
    "RandomResizedCrop, arguments": transform(
        scenes,
        call(T.RandomResizedCrop, (5, 7), scale=(0.4, 0.9), ratio=(1, 2), interpolation="cubic", **SCENE),
        INTERPOLATED,
    ),
    "RandomRotation": transform(images, call(T.RandomRotation, 30), WARPED),
    "RandomRotation, arguments": transform(
        scenes, call(T.RandomRotation, (10, 80), fill=90, p=0.8, **SCENE), WARPED_WITH_FILL
    ),
    "Resize": transform(images, call(T.Resize, 6), INTERPOLATED),
    "Resize, arguments": transform(
        scenes, call(T.Resize, (3, 6), crop_to_aspect_ratio=True, interpolation="area", **SCENE), INTERPOLATED
    ),
    "Resize, padded": transform(scenes, call(T.Resize, 6, pad_to_aspect_ratio=True, fill=9, **SCENE), INTERPOLATED),
    "Resize, shorter side": transform(images, call(T.Resize, 6, keep_aspect_ratio=True), INTERPOLATED),
    "Resize, nearest": transform(images, call(T.Resize, (5, 11), interpolation="nearest")),
    "Resize, marked mask": transform(call(S.Manifest, "photos.csv"), call(T.Resize, 5), INTERPOLATED),
}

SERIES = {
    "AddNoise": transform(sounds, call(T.AddNoise), SUMS),
    "AddNoise, arguments": transform(second(waveform, 20, 2), call(T.AddNoise, (0, 5), p=0.7, field=1), SUMS),
    "AddNoise, recordings": transform(sounds, call(T.AddNoise, noise=S.Arrays(stacked(waveform, 300))), SUMS),
    "Features": transform(signals, call(T.Features), SUMS),
    # Small values, so that the variance does not dwarf the others and their tolerance.
    "Features, arguments": transform(
        second(waveform, 14, 2), call(T.Features, [*STATISTICS, user.spread], field=1), SUMS
    ),
    "LogMel": transform(sounds, call(T.LogMel), SUMS),
    "LogMel, arguments": transform(second(waveform, 300), call(T.LogMel, **MEL, sample_rate=8000, field=1), SUMS),
    "MFCC": transform(sounds, call(T.MFCC), SUMS),
    "MFCC, python_speech_features": transform(sounds, call(T.MFCC, "python_speech_features"), SUMS),
    "MFCC, arguments": transform(
        second(waveform, 300),
        call(T.MFCC, n_mfcc=6, **MEL, preemphasis=0.9, lifter=10, sample_rate=8000, field=1),
        SUMS,
    ),
    "PadOrTrim": transform(sounds, call(T.PadOrTrim, 200)),
    "PadOrTrim, duration": transform(sounds, call(T.PadOrTrim, duration_s=0.025, position="random")),
    "PadOrTrim, arguments": transform(steps, call(T.PadOrTrim, 14, position="center", field=1)),
    "PadOrTrim, aligned": transform(steps, call(T.PadOrTrim, 14, position="random", field=1, aligned=[2])),
    "RandomGain": transform(sounds, call(T.RandomGain), SUMS),
    "RandomGain, arguments": transform(second(waveform, 20), call(T.RandomGain, (-3, 12), p=0.7, field=1), SUMS),
    "SpecAugment": transform(spectrograms, call(T.SpecAugment), SUMS),
    "SpecAugment, arguments": transform(
        second(waveform, 20, 8),
        call(
            T.SpecAugment,
            time_masks=3,
            time_fraction=0.2,
            frequency_masks=1,
            frequency_fraction=0.5,
            fill=-1,
            p=0.7,
            field=1,
        ),
    ),
    "TimeShift": transform(sounds, call(T.TimeShift)),
    "TimeShift, arguments": transform(steps, call(T.TimeShift, (-0.2, 0.5), p=0.7, field=1)),
    "TimeShift, aligned": transform(steps, call(T.TimeShift, 0.4, field=1, aligned=[2])),
    "Window": transform(signals, call(T.Window, 5)),
    "Window, text": transform(reads, call(T.Window, 3, 2, 1)),
    "Window, arguments": transform(steps, call(T.Window, 4, 2, 2, field=1, aligned=[2])),
}

SYMBOLS = {
    "OneHot": transform(lambda: S.Arrays(np.arange(5) % 3), call(T.OneHot, 3)),
    "OneHot, class names": transform(sites, call(T.OneHot, ["n", "ie", "ei"], field=1)),
    "OneHot, arguments": transform(
        sites, call(T.OneHot, "ACGT", ignore_case=True, unknown="zeros", length=8, flatten=True, dtype="uint8")
    ),
    "ReverseComplement": transform(reads, call(T.ReverseComplement)),
    "ReverseComplement, aligned": transform(
        lambda: S.Arrays(["AACG", "TG", "CAT"], [[1, 2, 3, 4], [5, 6], [7, 8, 9]]),
        call(T.ReverseComplement, p=0.5, aligned=[1]),
    ),
    "ReverseComplement, arguments": transform(
        lambda: S.Arrays(np.arange(3), ["AACG", "TG", "CAT"]).pipe(T.OneHot("ACGT", field=1)),
        call(T.ReverseComplement, p=0.5, field=1),
    ),
}

BATCHES = {
    "AppendFlipped": batch_transform(labelled, call(T.AppendFlipped)),
    "AppendFlipped, arguments": batch_transform(scenes, call(T.AppendFlipped, "vertical", swap=[], **SCENE), SUMS),
    "CutMix": batch_transform(labelled, call(T.CutMix), SUMS),
    "CutMix, arguments": batch_transform(
        labelled_twice, call(T.CutMix, 0.5, p=0.8, field=1, label=2, aligned=[]), SUMS
    ),
    "CutMix, aligned": batch_transform(labelled_twice, call(T.CutMix, field=1, label=2, aligned=[0]), SUMS),
    "MixUp, aligned": batch_transform(labelled_twice, call(T.MixUp, field=1, label=2, aligned=[0]), SUMS),
    "MixUp": batch_transform(labelled, call(T.MixUp), SUMS),
    "MixUp, arguments": batch_transform(labelled_twice, call(T.MixUp, 2, p=0.8, field=1, label=2, aligned=[]), SUMS),
    "Normalize, batches": batch_transform(labelled, call(T.Normalize, 0.5, [0.2, 0.3, 0.4]), SUMS),
}

# The release lacks these arguments, and so has no cache entries for them.
NEWER_READERS = {
    "Folder": source(
        call(
            S.Folder,
            "signals",
            np.load,
            gl.Field((14, 3), "float64"),
            extensions=["npy"],
            class_names=["walk"],
            ignore=["/run"],
        )
    ),
    "VideoFolder": source(call(S.VideoFolder, "videos", 3)),
    "VideoFolder, arguments": source(
        call(S.VideoFolder, "videos", 2, fps=2, clips=2, class_names=["up", "down"], ignore=["2.avi"])
    ),
    "VolumeFolder": source(call(S.VolumeFolder, "scans")),
    "VolumeFolder, arguments": source(call(S.VolumeFolder, "scans", "organs", spacing=(2, 1, 1.5)), SUMS),
    "Yolo": source(call(S.Yolo, "yolo.yaml")),
    "Yolo, arguments": source(call(S.Yolo, "yolo.yaml", "val", class_names=["dog", "cat"])),
    "Voc": source(call(S.Voc, "voc")),
    "Voc, arguments": source(call(S.Voc, "voc", "val", class_names=["dog", "cat"])),
    "Coco, masks and keypoints": source(call(S.Coco, "shapes.json", "scenes", masks=True, keypoints=True)),
    "TextLines, records": source(call(S.TextLines, "rows.jsonl")),
    "JsonLines, records": source(call(S.JsonLines, "rows.jsonl", LINE | {"none": user.NUMBER}, missing=-1)),
    "Parquet, records": source(call(S.Parquet, "rows.parquet", missing="")),
    "TarShards, records": source(call(S.TarShards, "shard.tar")),
    "split of records": Case(lambda: gl.split(S.JsonLines("rows.jsonl", LINE), {"a": 0.6, "b": 0.4})["a"], OPTIONS),
    "Csv": source(call(S.Csv, "photos.csv")),
    "Csv, arguments": source(
        call(
            S.Csv,
            "gaps/run/a.tsv",
            ["é"],
            missing=-1,
            types={"é": "float64"},
            dtype="float64",
            encoding="cp1252",
            quotes=True,
            **REACH,
        )
    ),
    "TFRecords": source(call(S.TFRecords, "numbers.tfrecord", {"n": user.NUMBER})),
    "TFRecords, arguments": source(call(S.TFRecords, "numbers.tfrecord", {"n": user.NUMBER}, **REACH)),
    "ImageFolder, channels, dtype and ignore": source(call(images, channels=4, dtype="uint16", ignore=["more"])),
    "MaskFolder, channels and dtype": source(call(S.MaskFolder, "scenes", "masks", channels=1, dtype="float32")),
    "AudioFolder, ignore": source(call(sounds, ignore=["1.wav"])),
    "SignalFolder, ignore": source(call(signals, ignore=["*.npy"])),
    "Manifest, missing": source(call(S.Manifest, "gaps/run/a.tsv", columns=["é"], encoding="cp1252", missing=-1)),
}

NEWER_STEPS = {
    "Lookup": transform(lambda: S.Arrays({"word": list("abcab")}), call(T.Lookup, ["b", "a"], "word")),
    "RandomCrop, foreground": transform(scenes, call(T.RandomCrop, 4, foreground=0.6, **SCENE), SUMS),
    "DecodeImage, channels and dtype": transform(shard, call(T.DecodeImage, channels=4, dtype="uint16")),
    "DecodeImage, bands": transform(shard, call(T.DecodeImage, channels=None, bands=3)),
    "Tiles": transform(scenes, call(T.Tiles, (5, 11), (2, 1), fill=9, **SCENE), SUMS),
    "RandomRot90": transform(scenes, call(T.RandomRot90, **SCENE), SUMS),
}

CASES = NEWER_STEPS | NEWER_READERS | SOURCES | STORED | IMAGES | SERIES | SYMBOLS | BATCHES
