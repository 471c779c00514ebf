import pyarrow as pa
import pytest

from hudi_flight.protocol.ipc import split_batch

MIB = 1024 * 1024


def texts(lengths, type=None):
    return pa.record_batch({"text": pa.array(["x" * length for length in lengths], type)})


@pytest.mark.parametrize(
    "batch",
    [
        texts([1000] * 5000),
        texts([1] * 5000 + [500_000] * 20 + [1] * 5000),
        pa.record_batch({"lists": [["x" * 1000] * 100] * 60}),
    ],
    ids=["even", "skewed", "nested"],
)
def test_pieces_are_small_and_lose_nothing(batch):
    pieces = list(split_batch(batch))
    assert max(map(pa.ipc.get_record_batch_size, pieces)) < 2 * MIB
    assert len(pieces) < 50
    assert pa.concat_batches(pieces).equals(batch)


def test_a_huge_row_goes_alone():
    assert [piece.num_rows for piece in split_batch(texts([3 * MIB, 3 * MIB]))] == [1, 1]


def test_a_row_limit_applies_as_well():
    assert [piece.num_rows for piece in split_batch(texts([1] * 5), max_rows=2)] == [2, 2, 1]
    assert list(split_batch(texts([]))) == []


def test_shared_text_is_not_sent_again_with_every_piece():
    batch = texts([1000] * 5000, pa.string_view())
    assert sum(map(pa.ipc.get_record_batch_size, split_batch(batch))) < 6 * MIB


def test_many_short_texts_are_split_too():
    batch = pa.record_batch([pa.repeat("a short text", 300_000)] * 2, names=["a", "b"])
    assert max(map(pa.ipc.get_record_batch_size, split_batch(batch))) < 2 * MIB
