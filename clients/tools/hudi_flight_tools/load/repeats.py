"""For a dry run: how many rows repeat a key, as the write would count them."""

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.hashing import factorize_strings
from hudi_flight_engine.config.table import TableConfig
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.keygen.paths import path_forms
from hudi_flight_engine.keygen.record_keys import key_forms
from hudi_flight_engine.runtime.sorting import Shuffle
from hudi_flight_engine.write.precombine import shift_row_number
from hudi_flight_tools.load.errors import LoadError

_SHARE_BYTES = 16 << 20
"""Of the files, which may be compressed, for each share of the keys that is counted in memory."""


class Repeats:
    """The keys wait on disk. Every form that a table may give them tells the same ones apart."""

    def __init__(self, config: TableConfig, schema: pa.Schema, input_bytes: int) -> None:
        self._keys = key_forms(config, schema)[0]
        self._paths = [] if config.global_keys else path_forms(config, schema)[:1]
        self._shuffle = Shuffle(input_bytes, _SHARE_BYTES)
        self._num_rows = 0

    def add(self, rows: pa.Table) -> None:
        if not rows.num_rows:
            return
        try:
            keys = self._keys.spell(rows, strict=True)
        except InvalidRequestError as error:
            raise LoadError(shift_row_number(str(error), self._num_rows)) from None
        for form in self._paths:
            paths, codes = form.spell(rows, strict=False)
            folders = pa.array(paths, pa.string()).take(codes)
            keys = pc.call_function("binary_join_element_wise", [folders, keys, "\0"])
        self._shuffle.add(pa.table({"key": keys}), keys)
        self._num_rows += rows.num_rows

    def count(self) -> int:
        return self._num_rows - sum(factorize_strings(share["key"])[1] for share in self._shuffle)
