"""The library in the child of a `fork`."""

import pytest

from tests.support import forking


@pytest.mark.parametrize("version", [6, 9])
def test_children_read_and_write_beside_their_parent(tmp_path, version):
    forking.run(forking.reading_and_writing, str(tmp_path / "t"), {}, version)


def test_locks_that_other_threads_hold_do_not_stop_a_child(tmp_path):
    forking.run(forking.forking_while_threads_work, str(tmp_path / "t"))


def test_a_scan_under_way_goes_on_only_in_the_parent(tmp_path):
    forking.run(forking.a_scan_under_way, str(tmp_path / "t"))
