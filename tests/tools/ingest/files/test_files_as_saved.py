"""Files as people save them give the table of the clean one, or a message."""

import bz2
import csv
import gzip
import io
import lzma
import random
import zipfile
from datetime import date

import pyarrow as pa
import pytest

from hudi_flight_tools.ingest.errors import LoadError

CLEAN = """\
id,name,price,order_date,paid,zip
1,"Zoë, Jr",1234.5,2026-01-31,true,01234
2,Bo,-0.25,2026-02-03,false,90210
3,,7.0,2026-12-25,true,00501
"""
TABLE = pa.table(
    {
        "id": [1, 2, 3],
        "name": ["Zoë, Jr", "Bo", None],
        "price": [1234.5, -0.25, 7.0],
        "order_date": [date(2026, 1, 31), date(2026, 2, 3), date(2026, 12, 25)],
        "paid": [True, False, True],
        "zip": ["01234", "90210", "00501"],
    }
)
TYPES = dict(zip(TABLE.schema.names, TABLE.schema.types, strict=True))
HEADER, *LINES = CLEAN.splitlines(keepends=True)
GERMAN = """\
ID;Name;Price;Order Date;Paid;ZIP
1;Zoë, Jr;1.234,50;31.01.2026;WAHR;01234
2;Bo;-0,25;03.02.2026;FALSCH;90210
3;;7;25.12.2026;WAHR;00501
"""
AMERICAN = """\
Id, Name, Price, Order Date, Paid, Zip
1, "Zoë, Jr" , "1,234.50", 1/31/2026, TRUE, "01234"
 2 ,Bo, (0.25), "Feb 3, 2026", False ,90210
3,,7, 25-Dec-2026,TRUE,00501
"""


def written(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def saved(**dialect):
    return written(csv.reader(io.StringIO(CLEAN)), **dialect)


def zipped(*names):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, CLEAN)
    return data.getvalue()


SAME = {
    "clean": CLEAN,
    "german": GERMAN.encode("cp1252"),
    "american": AMERICAN,
    "tabs in utf-16": saved(delimiter="\t").encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "bom": CLEAN.encode("utf-8-sig"),
    "pipes": saved(delimiter="|"),
    "sep line": "sep=^\r\n" + saved(delimiter="^"),
    "cr": saved(lineterminator="\r"),
    "no last line end": CLEAN.rstrip(),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "title": "Orders,,,,,\n,,,,,\n" + CLEAN,
    "bare title": "Orders of 2026\n" + CLEAN,
    "comments": "# exported, by us\n# on Monday\n" + CLEAN,
    "details": "Account:,17\nFrom:,May\n\n" + CLEAN,
    "empty rows": "\n" + HEADER + "\n   \n,,,,,\n".join(LINES) + ",,,,,\n\n\x1a",
    "total": CLEAN + "Total,,1241.25,,,\n",
    "padded total": CLEAN + " Total , , 1241.25 , , , \n",
    "row of spaces": CLEAN + " , ,  , , , \n",
    "padded header, twice": AMERICAN.replace(
        "\n3,", "\nId, Name, Price, Order Date, Paid, Zip\n3,"
    ),
    "padded trailing delimiter": CLEAN.replace("\n", ", \n"),
    "german total": GERMAN + "Summe;;1.241,25;;;\n;;;;;\n",
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "trailing delimiter below the header": HEADER + "".join(LINES).replace("\n", ",\n"),
    "joined files": HEADER + LINES[0] + "\ufeff" + HEADER + "".join(LINES[1:]),
    "gzip in parts": gzip.compress(HEADER.encode()) + gzip.compress("".join(LINES).encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "lz4": pa.compress(CLEAN.encode(), "lz4", asbytes=True),
    "zip": zipped("orders.csv", "__MACOSX/._orders.csv"),
}


@pytest.mark.parametrize("form", SAME)
def test_each_form_gives_the_same_table(read, form):
    assert read(SAME[form]) == TABLE
    assert read(SAME[form], table=TYPES, block_bytes=16) == TABLE


def test_files_of_one_load_may_differ(read):
    assert read(GERMAN, CLEAN, AMERICAN) == pa.concat_tables([TABLE] * 3)


def test_what_was_skipped_or_guessed_is_said(read):
    read(("Orders\n\n" + GERMAN + "Summe;;1.241,25;;;\n").encode("cp1252"))
    assert 'in.csv, line 1: "Orders" is skipped' in read.notes
    assert "line 4: the byte 0xEB is not utf-8, so the file is read as cp1252" in read.notes
    assert 'line 4: in column "price", "1.234,50" is read as 1234.50' in read.notes
    assert "line 7: the row of totals is skipped" in read.notes


UNCLEAR = [
    (
        "a,b\n1,2\n3\n",
        "line 3: the row has 1 field, not 2; pass --ragged",
        {"ragged": True},
        [2, None],
    ),
    ("a,b\n1,2\n3,4,,\n", "line 3: the row has 4 fields.*--ragged", {"ragged": True}, [2, 4]),
    ("a,b\n1,2\n(1 row)\n", "line 3: .*--skip-footer 1", {"skip_footer": 1}, [2]),
    ("a,b\nx,2\ny,3\nTotal,9\n", "line 4: .*--skip-footer 0", {"skip_footer": 0}, [2, 3, 9]),
    ('a,b\n1,"x\n2,y\n', "line 2: .*never closed.*--quote", {"quote": ""}, ['"x', "y"]),
    ('a,b\n1,"x\\"y"\n', "line 2: text follows the closing.*--escape", {"escape": "\\"}, ['x"y']),
    ("1,2\n3,4\n", 'line 1: "1" looks like a value.*--names', {"names": ("a", "b")}, [2, 4]),
    ("Who,,Sums\na,b,c\nx,1,2\n", "line 1: .*--header-line 2", {"header_line": 2}, [1]),
    ("a,b\n,kg\nx,1\ny,2\n", "line 2: .*units.*--data-line 3", {"data_line": 3}, [1, 2]),
    ("a,x;b\n1,2;3\n", 'line 1: .*"," or by ";"; pass --delimiter', {"delimiter": ";"}, [3]),
    ("b\n1,5\n2,5\n", "--delimiter|--names", {"delimiter": ";"}, [1.5, 2.5]),
    ("b\nLee, Bo\nRay, Al\n", "line 1: .*--delimiter", {"delimiter": ";"}, ["Lee, Bo", "Ray, Al"]),
    (
        "a,b\n1,x\n2,Привет\n".encode("cp1251"),
        "line 3: .*--encoding",
        {"encoding": "cp1251"},
        ["x", "Привет"],
    ),
    (
        "a,b\n1,Wałęsa\n".encode("cp1250"),
        "line 2: .*--encoding",
        {"encoding": "cp1250"},
        ["Wałęsa"],
    ),
    (
        "a,b\n1,café\n".encode("mac-roman"),
        "line 2: .*--encoding",
        {"encoding": "mac-roman"},
        ["café"],
    ),
]


@pytest.mark.parametrize(("content", "message", "flags", "expected"), UNCLEAR)
def test_what_is_unclear_names_the_flag_that_settles_it(read, content, message, flags, expected):
    with pytest.raises(LoadError, match=f"^in.csv.*({message})"):
        read(content)
    assert read(content, **flags)["b"].to_pylist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ('a,b\n"x\ny",1\n\n2,3,4\n', "line 5: the row has 3 fields, not 2; put quotes"),
        ("a\né\n".encode() + b"\xe9\n", "line 3: the byte 0xE9 is not utf-8"),
        ("a\né\n".encode() + b"x\n" * 50_000 + b"\xe9\n", "line 50003: the byte 0xE9 is not"),
        ("a\nKöln\nGenève Zürich\n".encode("cp850"), "line 3: the file is not UTF-8, nor"),
        (b"a\n\xe9\n" + "é\n".encode(), "line 3: the file is not UTF-8, nor"),
        (gzip.compress(CLEAN.encode())[:-12], "damaged or cut short"),
        (gzip.compress(CLEAN.encode())[:-8] + bytes(8), "damaged or cut short"),
        (SAME["bzip2"][:-5], "damaged or cut short"),
        (SAME["xz"][:-5], "damaged or cut short"),
        (SAME["lz4"][:-5], "damaged or cut short"),
        (SAME["zip"][:-5], "damaged or cut short"),
        (pa.compress(CLEAN.encode(), "zstd", asbytes=True)[:-5], "damaged or cut short"),
        (zipped("a.csv", "b.csv"), "the archive has 2 files"),
        (zipped("[Content_Types].xml"), "save the sheet as CSV"),
        (b"\x7fELF\x02\x01\x01\0\0\0\0\0\n", "it is not text"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_broken_files_are_refused(read, content, message):
    with pytest.raises(LoadError, match=f"^in.csv.*{message}"):
        read(content)


def test_the_first_odd_byte_may_come_late(read):
    rows = read(b"a,b\n" + b"1,plain\n" * 30_000 + b"2,caf\xe9\n", block_bytes=50_000)
    assert rows["b"][-1].as_py() == "café"
    assert "line 30002" in read.notes


@pytest.mark.parametrize(
    "encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_short_files_are_decoded(read, encoding):
    for text in ("é", "£5", "€ 12", "naïve", "5 \u2013 6", "it\u2019s", "Škoda", "µg", "cœur", "½"):
        assert read(f"ab,c\n1,{text}\n".encode(encoding))["c"].to_pylist() == [text]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("offset", [1023, 65_535, 299_999, 300_000, 590_000])
def test_the_first_letter_beyond_ascii_may_be_anywhere_in_a_block(read, encoding, offset):
    lines = "abc\n" * (offset // 4)
    last = "x" * (offset % 4) + "é"
    rows = read(f"{lines}{last}\n".encode(encoding), block_bytes=300_000)
    assert rows["abc"][-1].as_py() == last


@pytest.mark.parametrize("seed", range(8))
def test_utf8_is_never_taken_for_another_encoding(read, seed):
    chance = random.Random(seed)
    letters = ["é", "я", "東", "😀", "\x02", "\x1b", "a" * 50][seed % 4 :]
    texts = ["x" + "".join(chance.choices(letters, k=9)) for _ in range(chance.choice([2, 4000]))]
    content = "".join(f"{text}\n" for text in ["word", *texts])
    assert read(content)["word"].to_pylist() == texts


def test_the_encoding_that_is_named_wins(read):
    assert read("a\né\n".encode(), encoding="cp1252")["a"].to_pylist() == ["Ã©"]
    for marked in ("utf-8-sig", "utf-16", "utf-32"):
        with pytest.raises(LoadError, match="byte order mark, so it is not cp1252"):
            read("a\né\n".encode(marked), encoding="cp1252")


def test_headers_become_names_that_hudi_can_store(read):
    rows = read(",Order Date,Größe (%),2026,userId,NAME,name,,Имя\n0,a,b,5,d,e,f,,g\n")
    assert rows.column_names == [
        *("column_1", "order_date", "grosse_pct", "_2026", "userId", "name", "name_2"),
        "u0438u043cu044f",
    ]
    table = {"orderDate": pa.string(), "who": pa.string()}
    rows = read("ORDER DATE,Имя\na,b\n", table=table, renames={"Имя": "who"})
    assert rows.to_pylist() == [{"orderDate": "a", "who": "b"}]


def test_only_what_has_no_quotes_is_null_or_trimmed_on_request(read):
    content = 'a,b\n1, x \n2," y "\n3,""\n4,\n5,NA\n6,"NA"\n7,5" nail\n'
    assert read(content)["b"].to_pylist() == [" x ", " y ", "", None, "NA", "NA", '5" nail']
    assert '" x " keeps its spaces; --trim-spaces' in read.notes
    rows = read(content, trim_spaces=True, nulls=("NA",))
    assert rows["b"].to_pylist() == ["x", " y ", "", None, None, "NA", '5" nail']


@pytest.mark.parametrize("seed", range(12))
def test_any_text_comes_back_wherever_blocks_end(read, seed):
    chance = random.Random(seed)
    delimiter, end = chance.choice(",;\t|"), chance.choice(["\n", "\r\n", "\r"])
    texts = [
        "".join(chance.choices('ab é",;|\t\n\r\\😀', k=chance.randint(1, 8))) for _ in range(60)
    ]

    def field(text):
        if not {*text} & {delimiter, *"\r\n"} and not text.lstrip().startswith('"'):
            return text
        pad = " " * (seed % 2)
        return pad + '"' + text.replace('"', '""') + '"' + pad

    lines = [f"n{delimiter}text", *(f"{n}{delimiter}{field(t)}" for n, t in enumerate(texts))]
    content = end.join(lines) + end
    settings = {"table": {"n": pa.int64(), "text": pa.string()}, "block_bytes": 8 + seed * 9}
    assert read(content, **settings).to_pydict() == {"n": list(range(60)), "text": texts}
    line = len(content.encode().splitlines()) + 1
    with pytest.raises(LoadError, match=f'line {line}: in column "n", "x" is not a number'):
        read(f"{content}x{delimiter}y", **settings)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_text_keeps_its_spaces_and_other_values_ignore_them(read, delimiter):
    content = " key , n , day ,note\nA, 1 , 2026-03-15 ,  \nA , 2,,x\u00a0\n A,  ,,\n"
    assert read(content.replace(",", delimiter), key=["key"]).to_pydict() == {
        "key": ["A", "A ", " A"],
        "n": [1, 2, None],
        "day": [date(2026, 3, 15), None, None],
        "note": ["  ", "x\u00a0", None],
    }


def test_nulls_in_the_first_row_are_no_units(read):
    assert read("a,b,c\nx,NA,N/A\ny,1,2\nz,3,4\n")["c"].to_pylist() == [None, 2, 4]


def test_empty_lines_in_a_single_column_get_a_note(read):
    assert read("a\n1\n\n2\n")["a"].to_pylist() == [1, 2]
    assert "line 3: empty lines are skipped" in read.notes
