"""Packing, budgets and rounded padding."""

import numpy as np
import pytest
from support import Draws, Numbers, peak_below

import genloader as gl
from genloader.sources import Arrays

FREE = gl.Field((None,), "int32")


def documents(lengths):
    """Document n holds n + 1 at each step."""
    tokens = [np.full(length, n + 1, "int32") for n, length in enumerate(lengths)]
    signature = {"tokens": FREE, "pairs": gl.Field((None, 2), "float32", pad=-1), "words": gl.Field((None,), "string")}
    spelt = gl.Map(
        lambda n: {"tokens": tokens[n], "pairs": np.c_[tokens[n], tokens[n]], "words": ["é"] * lengths[n]}, signature
    )
    return Numbers(len(lengths)).pipe(spelt)


def packed(source, **options):
    batches = list(gl.Batches(source, **{"batch_size": 4, "workers": 0, **options}))
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def test_a_packed_row():
    rows = packed(documents([2, 0, 4, 1]), pack=4)
    assert rows["tokens"].tolist() == [[1, 1, 4, 0], [3, 3, 3, 3]]
    assert rows["segment_ids"].tolist() == [[1, 1, 2, 0], [1, 1, 1, 1]]
    assert rows["positions"].tolist() == [[0, 1, 0, 0], [0, 1, 2, 3]]
    assert rows["pairs"][0, :, 1].tolist() == [1, 1, 4, -1] and rows["words"][0, 2:].tolist() == ["é".encode(), b""]
    assert rows["segment_ids"].dtype == rows["positions"].dtype == np.int32


def test_documents_stay_whole_and_leave_little_padding():
    lengths = np.random.default_rng(0).integers(5, 61, 1500)
    tokens = packed(documents(lengths), pack=100)["tokens"]
    assert (tokens == 0).mean() < 0.03
    assert np.bincount(tokens.ravel())[1:].tolist() == lengths.tolist()
    assert sum(len(set(row) - {0}) for row in tokens) == len(lengths)


def test_split_documents_run_on_in_order():
    lengths = np.random.default_rng(0).choice([0, 1, 3, 7, 30], 100)
    rows = packed(documents(lengths), pack=7, pack_split=True)
    stream = np.repeat(np.arange(100) + 1, lengths).tolist()
    assert rows["tokens"].ravel().tolist() == stream + [0] * (-len(stream) % 7)
    for tokens, ids, positions in zip(*(rows[name][:-1] for name in ("tokens", "segment_ids", "positions"))):
        assert ids.tolist() == (np.unique(tokens, return_inverse=True)[1] + 1).tolist()
        assert positions.tolist() == [at - tokens.tolist().index(token) for at, token in enumerate(tokens)]


def test_packed_rows_name_their_items_and_may_come_singly():
    batches = gl.Batches(documents([2, 3, 1]), None, pack=4, pack_split=True, workers=0)
    assert [(items, row["tokens"].tolist()) for items, row in batches.with_items()] == [
        ([0, 1], [1, 1, 2, 2]),
        ([1, 2], [2, 3, 0, 0]),
    ]
    assert len(packed(documents([4] * 7), pack=4, drop_remainder=True)["tokens"]) == 4


def test_a_sample_that_cannot_be_packed_names_its_item_and_can_be_skipped():
    with pytest.raises(gl.SignatureError, match=r"item 1: a sample of length 5 .* pack=4.*pack_split"):
        packed(documents([2, 5]), pack=4)
    with pytest.raises(gl.SignatureError, match=r"item 1: .*sample\['a'\] has 2, sample\['b'\] has 3"):
        packed(Arrays({"a": [[1], [1, 2]], "b": [[1], [1, 2, 3]]}), pack=4, pack_split=True)
    with pytest.warns(gl.GenloaderWarning, match="Skipped"):
        assert packed(documents([2, 5, 2]), pack=4, on_error="skip")["tokens"].tolist() == [[1, 1, 3, 3]]
    with pytest.raises(ValueError, match="nothing to pack"):
        packed(documents([0, 0]), pack=4)


@pytest.mark.parametrize("buckets", [None, [10, 25]])
@pytest.mark.parametrize("multiple", [None, 8])
def test_a_budget_takes_as_many_rows_as_fit(buckets, multiple):
    lengths = np.random.default_rng(0).choice([0, 1, 5, 9, 20, 33, 70], 400).tolist()
    rounded = [max(1, -(-n // multiple)) * multiple if multiple else n for n in lengths]
    expected = []
    for bucket in range(3):
        batch = []
        for n in np.flatnonzero(np.searchsorted(buckets or [], lengths, side="right") == bucket).tolist():
            if batch and (len(batch) == 6 or (len(batch) + 1) * max(rounded[m] for m in [*batch, n]) > 64):
                expected, batch = [*expected, batch], []
            batch.append(n)
        expected += [batch] * bool(batch)
    options = {"buckets": buckets, "batch_budget": 64, "pad_to_multiple_of": multiple}
    found = list(gl.Batches(documents(lengths), 6, workers=0, **options).with_items())
    assert (sorted if buckets else list)(items for items, _ in found) == sorted(expected)
    assert all(batch["tokens"].shape[1] == max(rounded[n] for n in items) for items, batch in found)


def test_every_free_axis_is_rounded_up_and_none_to_zero():
    source = Numbers(3).pipe(gl.Map(lambda n: np.ones((4 * n, 3, n)), gl.Field((None, 3, None), "float32", pad=7)))
    batches = gl.Batches(source, 1, pad_to_multiple_of=4, workers=0)
    assert len(batches) == 3
    assert [(batch.shape[1:], (batch == 7).sum()) for batch in batches] == [
        ((4, 3, 4), 48),
        ((4, 3, 4), 36),
        ((8, 3, 4), 48),
    ]


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (documents([1]), {"pack_split": True}, "pack_split has no effect without pack"),
        *(
            (documents([1]), {"pack": 4, name: 4}, f"pack and {name}")
            for name in ("batch_budget", "pad_to_multiple_of")
        ),
        (documents([1]), {"pack": 4, "buckets": [2]}, "pack and buckets"),
        (documents([1]), {"batch_budget": 4, "drop_remainder": True}, "batch_budget and drop_remainder"),
        (documents([1]), {"batch_budget": 4, "batch_size": None}, "batch_budget needs batches"),
        (Numbers(), {"batch_budget": 4}, "batch_budget needs a field with a free axis"),
        (Numbers(), {"pad_to_multiple_of": 4}, "pad_to_multiple_of needs a field with a free axis"),
        (Draws([1]), {"pack": 4}, "pack needs samples that are dicts"),
        (Arrays({"a": [[1], [1, 2]], "label": [0, 1]}), {"pack": 4}, "free first axis in each field"),
        (Arrays({"positions": [[1], [1, 2]]}), {"pack": 4}, "pack adds the field 'positions'"),
    ],
)
def test_what_cannot_go_together_is_named(source, options, words):
    with pytest.raises(ValueError, match=words):
        gl.Batches(source, **options)


@pytest.mark.parametrize("in_blocks", [False, True])
def test_a_long_document_costs_only_itself_among_an_items_others(in_blocks):
    class File(Numbers):
        signature = {"tokens": FREE}  # noqa: RUF012

        def generate(self, item, rng):
            rows = [[n] * (9 if n == 3 else 2) for n in range(1, 40)]
            yield from [gl.Block({"tokens": rows})] if in_blocks else ({"tokens": row} for row in rows)

    with pytest.warns(gl.GenloaderWarning, match="length 9"):
        assert set(packed(File(1), pack=4, on_error="skip")["tokens"].ravel()) == {*range(1, 40)} - {3}


def test_with_steps_a_row_holds_no_document_twice():
    rows = packed(documents([3, 3, 4, 6, 2] * 4), pack=10, steps=9)
    assert all(len(set(row) - {0}) == ids.max() for row, ids in zip(rows["tokens"], rows["segment_ids"]))
    with pytest.raises(ValueError, match="nothing to pack"):
        packed(documents([0]), pack=4, steps=1)


@pytest.mark.parametrize(
    "options", [{"pack": 512, "pack_split": True}, {"pack": 2048}, {"batch_budget": 2048, "batch_size": 4096}]
)
def test_large_samples_are_taken_a_few_at_a_time(options):
    signature = {"x": gl.Field((None, 256), "float32")}
    source = Numbers(70).pipe(gl.Map(lambda _: {"x": np.zeros((2000, 256), "float32")}, signature))
    with peak_below((80 if options.get("pack") == 2048 else 32) << 20):
        batches = gl.Batches(source, workers=0, memory_limit=16 << 20, **{"batch_size": 1, **options})
        assert sum(1 for _ in batches) >= 70
