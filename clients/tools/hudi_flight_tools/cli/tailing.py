"""`hudi-flight tail`: a table's changes, printed as they are committed."""

from collections.abc import Iterable
from contextlib import suppress

import pyarrow as pa

from hudi_flight import Increment
from hudi_flight_server.core.export.text import concat_text, to_json
from hudi_flight_tools.cli.exits import forget_output
from hudi_flight_tools.cli.output import pages, print_rows
from hudi_flight_tools.cli.printing import harmless, note

_CHANGE = "_change"


def print_feed(feed: Iterable[Increment], checkpoint: str | None, *, as_json: bool) -> None:
    """A feed has no end, so Ctrl-C and a closed pipe are its ordinary ones."""
    try:
        with suppress(KeyboardInterrupt):
            if checkpoint:
                note(f"checkpoint {checkpoint}")
            for increment in feed:
                rows = increment.rows
                if as_json:
                    print_rows(rows.schema, rows.to_batches(), "json")
                else:
                    _print_lines(rows)
                note(f"checkpoint {increment.checkpoint}")
    except BrokenPipeError:
        forget_output()


def _print_lines(rows: pa.Table) -> None:
    names = [name for name in rows.column_names if name != _CHANGE]
    for page in pages(rows.to_batches()):
        pairs = (concat_text(f" {harmless(name)}=", to_json(page[name])) for name in names)
        print("\n".join(concat_text(page[_CHANGE], *pairs).to_pylist()), flush=True)
