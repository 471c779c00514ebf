"""The blocks of docs/how-to/iceberg.md, each in the engines that its comment names."""

from tests.iceberg.engines import NAMES
from tests.iceberg.trips import create_trips
from tests.support.access import make_token
from tests.support.docs import blocks
from tests.support.stores import BUCKET, KEY, SECRET

BLOCKS = blocks("iceberg.md")


def test_the_blocks_for_a_disk(with_token, guarded_trips, minio):
    assert run_blocks("run by", with_token, minio) == set(NAMES)


def test_the_blocks_for_an_object_store(s3, minio):
    create_trips(s3, name="trips")
    assert run_blocks("run in a store by", s3, minio) == set(NAMES)


def run_blocks(note, catalog, minio):
    """Returns the engines that printed the latest rows. Any other output fails the test."""
    values = {
        "http://127.0.0.1:8818/iceberg": catalog.uri,
        "127.0.0.1:9000": f"127.0.0.1:{minio.port}",
        "my-token": make_token("ada"),
        "my-key": KEY,
        "my-secret": SECRET,
        "my-bucket": BUCKET,
    }

    def find_fault(engine, output):
        return ("rider 3@20" not in output or "rider 3@10" in output) and f"printed {output!r}"

    have_read = set()
    for block in (one for one in BLOCKS if note in one.notes):
        text, names = block.text, block.notes[note].split()
        for placeholder, value in values.items():
            text = text.replace(placeholder, value)
        if block.language == "properties":
            catalog.engines["spark"].call("configure", dict(map(str.split, text.splitlines())))
        else:
            catalog.engines.only(*names).check(find_fault, "run", text)
            have_read.update(names)
    return have_read


def test_no_block_for_an_engine_is_left_out():
    assert [one.language for one in BLOCKS if not one.notes] == ["sh"]
