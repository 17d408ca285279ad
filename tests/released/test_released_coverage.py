"""All that is public and shapes the data has a case. `record.py` says how to pin a new one."""

import dataclasses
import inspect

from released import store
from released.cases import built_ins, caches, streams, with_tensorflow

import genloader as gl
from genloader.stream.options import Options

STREAMS = [streams.CASES, built_ins.CASES, with_tensorflow.CASES]
CACHES = [caches.CASES, with_tensorflow.CACHES]
CASES = [case for cases in STREAMS for case in cases.values()]
BUILT_INS = {name: getattr(module, name) for module in (gl.sources, gl.transforms) for name in module.__all__}


def test_every_option_is_given_another_value_than_its_default():
    defaults = {field.name: repr(field.default) for field in dataclasses.fields(Options)}
    given = {name for case in CASES for name, value in case.options.items() if repr(value) != defaults[name]}
    assert given == defaults.keys()


def test_every_argument_of_every_built_in_is_given():
    missing = {(name, argument) for name, kind in BUILT_INS.items() for argument in inspect.signature(kind).parameters}
    for call in filter(None, (case.built_in for case in CASES)):
        bound = inspect.signature(call.func).bind(*call.args, **call.keywords)
        missing -= {(call.func.__name__, argument) for argument in bound.arguments}
    assert missing == set()


def test_every_built_in_has_a_case_of_its_name():
    assert BUILT_INS.keys() - {name for cases in STREAMS for name in cases} == set()


def test_every_sampler_has_a_case():
    assert set(gl.samplers.__all__) <= {type(case.options.get("sampler")).__name__ for case in CASES}


def test_every_built_in_that_can_be_cached_has_released_entries():
    only_for_batches, never_found_again = {"AppendFlipped", "CutMix", "MixUp"}, {"Albumentations"}
    newer = {*built_ins.NEWER_STEPS, *built_ins.NEWER_READERS}  # The release lacks these.
    assert (
        BUILT_INS.keys() - {name for cases in CACHES for name in cases} - newer == only_for_batches | never_found_again
    )


def test_cases_and_pins_match_one_to_one():
    assert sorted(name for cases in (*STREAMS, streams.CORRECTED) for name in cases) == sorted(
        store.read_json("streams.json")
    )
    assert sorted(name for cases in CACHES for name in cases) == sorted(store.read_archive("entries.zip"))
