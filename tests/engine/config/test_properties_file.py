"""Properties files as Java writes them, and as people edit them."""

from random import Random

import pytest

from hudi_flight_engine.config.properties_file import parse_properties, render_properties
from hudi_flight_engine.errors import CorruptError


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"a=1\r\nb:2\rc 3\n\t d \t= 4", {"a": "1", "b": "2", "c": "3", "d": "4"}),
        (b"#a=1\n  !b=2\\\nc=#3\n\n", {"c": "#3"}),
        (b"a=1,\\\n    2\nb=\\\\\nc", {"a": "1,2", "b": "\\", "c": ""}),
        (b"a\\=\\ b==c\\:d\\t", {"a= b": "=c:d\t"}),
        (b"a=\\u00e9\xe9\\uD83D\\uDE00\\\\u12", {"a": "éé😀\\u12"}),
        (b"a=1\na=2", {"a": "2"}),
    ],
)
def test_javas_syntax(data, expected):
    assert parse_properties(data) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_gives_the_encoding(encoding):
    assert parse_properties("\ufeffa=é\nb=2".encode(encoding)) == {"a": "é", "b": "2"}


@pytest.mark.parametrize("data", [b"a=\\u00", b"a=\\u00zz", b"a=1\n\0\0\0\0"])
def test_a_broken_escape_or_zeroed_bytes_are_corrupt(data):
    with pytest.raises(CorruptError, match=r"hoodie\.properties"):
        parse_properties(data)


def test_any_text_round_trips():
    random = Random(0)

    def text():
        return "".join(random.choices("au0 \t\n\r\f\0\\=:#!é東😀", k=random.randrange(6)))

    for _ in range(2000):
        entries = {text(): text() for _ in range(3)}
        assert parse_properties(render_properties(entries)) == entries
