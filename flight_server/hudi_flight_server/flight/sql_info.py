"""Flight SQL's SQL info: the features of the server, by the ids of the protocol."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import pyarrow as pa

from hudi_flight_server.core.session import Session

_TEXT, _FLAG, _LONG, _INT, _WORDS, _MAP = range(6)
"""The kinds of value, as positions in the union below."""
_UNION_MEMBERS: list["pa.Field[Any]"] = [
    pa.field("string_value", pa.string()),
    pa.field("bool_value", pa.bool_()),
    pa.field("bigint_value", pa.int64()),
    pa.field("int32_bitmask", pa.int32()),
    pa.field("string_list", pa.list_(pa.string())),
    pa.field("int32_to_int32_list_map", pa.map_(pa.int32(), pa.list_(pa.int32()))),
]
SQL_INFO_SCHEMA = pa.schema(
    [
        pa.field("info_name", pa.uint32(), nullable=False),
        pa.field("value", pa.dense_union(_UNION_MEMBERS)),
    ]
)

# Flight SQL's codes of types, for the table of casts
_BIGINT, _BIT, _DATE, _DECIMAL, _FLOAT, _INTEGER, _REAL = 0, 2, 4, 5, 6, 7, 13
_TIME, _TIMESTAMP, _VARBINARY, _VARCHAR = 15, 16, 18, 19
_NUMBERS = [_BIGINT, _BIT, _DECIMAL, _FLOAT, _INTEGER, _REAL]
_CASTS = {
    **{number: [*_NUMBERS, _VARCHAR] for number in _NUMBERS},
    _DATE: [_DATE, _TIMESTAMP, _VARCHAR],
    _TIME: [_TIME, _VARCHAR],
    _TIMESTAMP: [_DATE, _TIME, _TIMESTAMP, _VARCHAR],
    _VARBINARY: [_VARBINARY, _VARCHAR],
    _VARCHAR: [*_NUMBERS, _DATE, _TIME, _TIMESTAMP, _VARBINARY, _VARCHAR],
}
_KEYWORDS = (
    "ANALYZE ANTI ASOF COMMENT CONFLICT EXCLUDE EXPLAIN HISTORY ILIKE LIMIT OFFSET OVERWRITE "
    "PARTITIONED PIVOT POSITIONAL PURGE QUALIFY RENAME REPLACE SCHEMAS SEMI SHOW TABLES "
    "TBLPROPERTIES TRUNCATE UNDROP UNPIVOT UNSET USE VIEWS"
)
"""Those that SQL:2003 lacks, as JDBC asks."""
_NUMERIC_FUNCTIONS = (
    "ABS ACOS ASIN ATAN ATAN2 CEILING COS COT DEGREES EXP FLOOR LOG10 MOD PI POWER RADIANS "
    "ROUND SIGN SIN SQRT TAN"
)
_STRING_FUNCTIONS = (
    "ASCII CONCAT LCASE LEFT LENGTH LTRIM REPEAT REPLACE RIGHT RTRIM SUBSTRING UCASE"
)
_DATETIME_FUNCTIONS = (
    "DAYNAME DAYOFMONTH DAYOFYEAR HOUR MINUTE MONTH MONTHNAME NOW QUARTER SECOND WEEK YEAR"
)

# JDBC fails on any id that is missing.
_INFO: dict[int, tuple[int, object]] = {
    0: (_TEXT, "hudi-flight"),
    1: (_TEXT, version("hudi-flight")),
    2: (_TEXT, pa.__version__),
    3: (_FLAG, False),  # read only
    4: (_FLAG, True),  # SQL
    5: (_FLAG, False),  # Substrait
    6: (_TEXT, None),  # its lowest version
    7: (_TEXT, None),  # its highest version
    8: (_INT, 1),  # transactions, with no savepoints
    9: (_FLAG, True),  # cancelling
    10: (_FLAG, True),  # bulk ingest
    11: (_FLAG, True),  # bulk ingest in transactions
    100: (_INT, 0),  # handles never expire
    101: (_INT, 0),  # when a transaction does, which is a setting
    500: (_FLAG, False),  # CREATE CATALOG
    501: (_FLAG, True),  # CREATE SCHEMA
    502: (_FLAG, True),  # CREATE TABLE
    503: (_INT, 1),  # names ignore case
    504: (_TEXT, '"'),
    505: (_INT, 1),  # quoted names too
    506: (_FLAG, True),  # all tables can be read
    507: (_INT, 3),  # nulls sort last
    508: (_WORDS, _KEYWORDS.split()),
    509: (_WORDS, _NUMERIC_FUNCTIONS.split()),
    510: (_WORDS, _STRING_FUNCTIONS.split()),
    511: (_WORDS, ["IFNULL"]),  # system functions
    512: (_WORDS, _DATETIME_FUNCTIONS.split()),
    513: (_TEXT, "\\"),  # the escape in name patterns
    514: (_TEXT, ""),  # other characters of names
    515: (_FLAG, True),  # column aliases
    516: (_FLAG, True),  # null plus anything is null
    517: (_MAP, list(_CASTS.items())),
    518: (_FLAG, True),  # table aliases
    519: (_FLAG, False),  # which must differ from the table's name
    520: (_FLAG, True),  # expressions in ORDER BY
    521: (_FLAG, True),  # ORDER BY of what is not selected
    522: (_INT, 0b11),  # GROUP BY of what is not selected
    523: (_FLAG, True),  # LIKE with ESCAPE
    524: (_FLAG, True),  # NOT NULL columns
    525: (_INT, 0b1),  # ODBC's minimum grammar
    526: (_INT, 0b1),  # SQL-92, entry level
    527: (_FLAG, False),  # integrity constraints
    528: (_INT, 0b110),  # full and limited outer joins; JDBC reads it as a bit mask
    529: (_TEXT, "schema"),
    530: (_TEXT, "procedure"),
    531: (_TEXT, "catalog"),
    532: (_FLAG, True),  # the catalog comes first in a name
    533: (_INT, 0),  # schemas in procedure calls, indexes and privileges
    534: (_INT, 0),  # catalogs in those
    535: (_INT, 0),  # positioned updates
    536: (_FLAG, False),  # SELECT FOR UPDATE
    537: (_FLAG, False),  # stored procedures
    538: (_INT, 0b1111),  # subqueries of every kind
    539: (_FLAG, True),  # correlated ones
    540: (_INT, 0b11),  # UNION and UNION ALL
    **dict.fromkeys(range(541, 562), (_LONG, 0)),  # no stated limit on any length or count
    556: (_FLAG, True),  # a row's size includes its blobs
    562: (_LONG, 3),  # default isolation: repeatable read; JDBC takes only 64 bits
    563: (_FLAG, True),  # transactions
    564: (_INT, 0b1000),  # isolation levels: that one
    565: (_FLAG, False),  # DDL commits a transaction
    566: (_FLAG, False),  # DDL is ignored in a transaction
    567: (_INT, 0b10),  # result sets go forward only
    568: (_INT, 0),  # concurrency of result sets of no stated type
    569: (_INT, 0b10),  # forward-only ones are read-only
    570: (_INT, 0),  # there are no scrolling ones, sensitive
    571: (_INT, 0),  # or not
    572: (_FLAG, True),  # batches of updates
    573: (_FLAG, False),  # savepoints in transactions
    574: (_FLAG, False),  # named parameters
    575: (_FLAG, False),  # locators update a copy
    576: (_FLAG, False),  # functions through the call escape
}
_NO_TRANSACTIONS = {562: (_LONG, 0), 563: (_FLAG, False), 564: (_INT, 0b1)}
"""For Arrow's JDBC driver, whose `rollback` sends nothing. Ours wraps it, and overrides these."""


def list_sql_info(session: Session, ids: Sequence[int]) -> pa.Table:
    """Return the SQL info with these ids, or all of it for none. Unknown ids are skipped."""
    timeout = min(round(1000 * session.settings.transaction_timeout), 2**31 - 1)
    info = _INFO | {101: (_INT, timeout)}
    if session.connection.client.driver == "jdbc":
        info |= _NO_TRANSACTIONS
    known = [id for id in dict.fromkeys(ids or _INFO) if id in _INFO]
    values: list[list[Any]] = [[] for _ in _UNION_MEMBERS]
    kinds, offsets = [], []
    for kind, value in (info[id] for id in known):
        kinds.append(kind)
        offsets.append(len(values[kind]))
        values[kind].append(value)
    union = pa.UnionArray.from_dense(
        pa.array(kinds, pa.int8()),
        pa.array(offsets, pa.int32()),
        [
            pa.array(member_values, member.type)
            for member_values, member in zip(values, _UNION_MEMBERS, strict=True)
        ],
        [member.name for member in _UNION_MEMBERS],
    )
    return pa.table([pa.array(known, pa.uint32()), union], schema=SQL_INFO_SCHEMA)
