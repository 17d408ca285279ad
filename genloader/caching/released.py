"""How release 1.0.0 described a source, so that the entries it stored are still found. They are only read.

It hashed every attribute of a built-in, and these are the ones it had. Add nothing. If one is renamed, write it as
`then=now`. If one is removed or holds something else, that built-in's released entries are no longer found.
"""

from typing import Any

from genloader.caching.built_ins import arguments_of, built_in_of, facts_of, users_part
from genloader.caching.definitions import CodeFingerprint
from genloader.spec.slot import Slot
from genloader.watching.ownership import is_ours

_FOLDER = "root class_names signature _is_labelled"
_FIELD = "field p _slot"
_SCENE = "field mask boxes keypoints _image _masks _boxes _keypoints"
_AFFINE = f"{_SCENE} degrees translate scale shear fill p"
_MEL = (
    f"{_FIELD} convention n_mels n_fft hop_length win_length window fmin fmax preemphasis sample_rate "
    "_librosa _hop _frame _window _filters"
)
_ATTRIBUTES = {
    "Arrays": "signature _arrays _rows",
    "AudioFolder": f"{_FOLDER} sample_rate",
    "FromDataset": "signature _elements",
    "FromGenerator": "fn signature args kwargs _items _is_serial _takes_rng",
    "ImageFolder": _FOLDER,
    "Manifest": "path encoding class_names signature _columns _parts _used",
    "Mix": "sources weights traits signature class_names",
    "Sequences": "path stream encoding sequence_column label_column class_names signature _is_table _classes",
    "SignalFolder": f"{_FOLDER} columns sample_rate missing encoding _channels",
    **dict.fromkeys(["Map", "Filter", "FlatMap"], "fn signature _takes_rng"),
    "AddNoise": f"{_FIELD} snr_db",
    "Albumentations": f"{_SCENE} shape dtype _pickled _by_thread",
    "CenterCrop": f"{_SCENE} size",
    "ColorJitter": f"{_FIELD} brightness contrast saturation hue",
    "Features": f"{_FIELD} features _steps",
    "GaussianBlur": f"{_FIELD} sigma",
    "LogMel": _MEL,
    "MFCC": f"{_MEL} n_mfcc lifter _cosines",
    "Normalize": f"{_FIELD} mean std _precision _terms",
    "OneHot": f"{_FIELD} categories ignore_case unknown length flatten dtype _spells _columns _rows _sorted_values "
    "_sorted_columns _column_of_byte _suits_batches",
    "PadOrTrim": f"{_FIELD} length duration_s position _length",
    "RandomAffine": _AFFINE,
    "RandomErasing": f"{_FIELD} scale ratio fill",
    "RandomFlip": f"{_SCENE} direction p",
    "RandomGain": f"{_FIELD} gain_db",
    "RandomResizedCrop": f"{_SCENE} size scale ratio interpolation",
    "RandomRotation": _AFFINE,
    "Resize": f"{_SCENE} size crop_to_aspect_ratio interpolation",
    "ReverseComplement": f"{_FIELD} _columns",
    "SpecAugment": f"{_FIELD} time_masks time_fraction frequency_masks frequency_fraction fill",
    "TimeShift": f"{_FIELD} fraction",
    "Window": "size shift horizon field aligned _reach _series _aligned _fan_out",
    # What those hold.
    "Classes": "path names _indexes",
    "Column": "manifest name kind has_decimal_commas classes sample_rate _is_whole _folder",
    "Traits": "name signature first_signature per_item at_most_one stages",
}
# The arguments and facts that those attributes cover under other names. Any other fact marks a correction.
_COVERED = {
    "Albumentations": "pipeline",
    "Arrays": "arrays",
    "FromDataset": "dataset",
    "FromGenerator": "items",
    "Manifest": "columns kinds",
    "Sequences": "classes",
    "SignalFolder": "channels",
}


class NotReleased(Exception):
    """The release could not have made this source."""


class ReleasedFingerprint(CodeFingerprint):
    def parts(self, value: Any) -> tuple:
        name = type(value).__name__ if is_ours(type(value)) else None
        if name == "Pipe":
            return "pipe", value.source, *value.transforms
        if name == "Part":
            return self.parts(value.source)
        if name == "Cached" and value._released_key:
            return "cache", value._released_key
        if name == "Operand":
            return "object field path user", Slot, value.field, value.path, value.user
        return super().parts(value)

    def object_parts(self, value: Any, state: dict) -> tuple:
        kind = built_in_of(value) or type(value)
        if not is_ours(kind) or not (kind.__name__ in _ATTRIBUTES or built_in_of(value)):
            return super().object_parts(value, state)
        names = {name.split("=")[0]: name.split("=")[-1] for name in _ATTRIBUTES.get(kind.__name__, "").split()}
        left_out = getattr(kind, "_parent_only", ())
        then = {old: None if new in left_out else state[new] for old, new in names.items() if new in state}
        if built_in_of(value):
            if not names or _unknown(value, state, names).difference(_COVERED.get(kind.__name__, "").split()):
                raise NotReleased
            then = users_part(value, state) | then
        if type(value) is kind and kind.__name__ in ("Map", "Filter", "FlatMap"):
            return "transform", kind, then["fn"], then["signature"]
        return super().object_parts(value, then)


def _unknown(value: Any, state: dict, attributes: dict) -> set[str]:
    """A built-in's facts, whatever their names, and those of its arguments that the release had no attribute for."""
    facts = {name for name, fact in facts_of(value).items() if fact is not None}
    return facts | (arguments_of(value, state).keys() - attributes.keys())
