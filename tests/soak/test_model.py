"""The soak's model check notices each kind of wrong answer."""

import pyarrow as pa
import pytest

from tests.soak.model import Writer, check_read, rows

WRITER = Writer("t", 1, begun=14, acknowledged=12)
RIGHT = WRITER.rows_after(12)


@pytest.mark.parametrize("step", [12, 13, 14])
def test_any_step_that_may_be_committed_passes(step):
    assert len(WRITER.rows_after(step)) in (150, 175)
    check_read([WRITER], lambda: WRITER.rows_after(step))


@pytest.mark.parametrize(
    "found",
    [
        WRITER.rows_after(11),
        WRITER.rows_after(15),
        RIGHT[1:],
        pa.concat_tables([RIGHT, RIGHT[:1]]),
        pa.concat_tables([RIGHT, rows([0], 12)]),
        RIGHT.set_column(3, "text", RIGHT["text"][::-1]),
    ],
    ids=["stale", "early", "lost", "doubled", "stray", "changed"],
)
def test_wrong_rows_fail(found):
    with pytest.raises(AssertionError):
        check_read([WRITER], lambda: found)
