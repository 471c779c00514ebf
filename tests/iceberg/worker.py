"""The process that holds one engine's session. It runs in `.venv-iceberg` or `.venv-spark`.

Pickled requests arrive on standard input, and replies go to a pipe of their own, because engines
print to standard output. Rows travel as Arrow streams. Each class imports its engine itself, so
that a process loads only one.

A `source` is a table's name as `(catalog, table)`, or the address of a metadata file. A `where` is
`(column, operator, value)`, `(column, "is null")`, `(column, "is not null")` or
`(column, "is nan")`. An `s3` is a dict of `endpoint`, `key`, `secret` and `bucket`.
"""

import importlib.resources
import io
import operator
import os
import pickle
import sys
from contextlib import redirect_stdout
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

REGION = "us-east-1"
"""An engine that is given no region asks Amazon for the bucket's."""

OPERATORS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def to_stream(rows):
    import pyarrow as pa

    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)
    return sink.getvalue().to_pybytes()


def to_utc_text(milliseconds):
    moment = datetime(1970, 1, 1) + timedelta(milliseconds=milliseconds)
    return moment.isoformat(" ", "milliseconds")


class PyIceberg:
    """Polars and Daft find their tables through it too."""

    def __init__(self, s3):
        self.s3 = s3
        self.catalogs = {}
        self.names = {}

    def attach(self, name, uri, token, s3):
        from pyiceberg.catalog import load_catalog

        options = self.properties(s3) | ({"token": token} if token else {})
        self.catalogs[name] = load_catalog(name, type="rest", uri=uri, **options)

    def properties(self, s3):
        return {
            "s3.endpoint": s3["endpoint"],
            "s3.region": REGION,
            "s3.access-key-id": s3["key"],
            "s3.secret-access-key": s3["secret"],
        }

    def load(self, source):
        from pyiceberg.table import StaticTable

        if isinstance(source, str):
            return StaticTable.from_metadata(source, self.properties(self.s3))
        return self.catalogs[source[0]].load_table(("default", source[1]))

    def tables(self, catalog):
        return [name for _, name in self.catalogs[catalog].list_tables("default")]

    def snapshots(self, source):
        return sorted((one.timestamp_ms, one.snapshot_id) for one in self.load(source).snapshots())

    def scan(self, source, where=None, snapshot=None, milliseconds=None):
        table = self.load(source)
        if milliseconds:
            snapshot = table.snapshot_as_of_timestamp(milliseconds).snapshot_id
        return self.open(table, snapshot, where)

    def open(self, table, snapshot, where):
        scan = table.scan(snapshot_id=snapshot)
        return scan.filter(self.condition(*where)) if where else scan

    def condition(self, column, test, *value):
        from pyiceberg import expressions

        kinds = {
            "=": expressions.EqualTo,
            "!=": expressions.NotEqualTo,
            "<": expressions.LessThan,
            "<=": expressions.LessThanOrEqual,
            ">": expressions.GreaterThan,
            ">=": expressions.GreaterThanOrEqual,
            "is null": expressions.IsNull,
            "is not null": expressions.NotNull,
            "is nan": expressions.IsNaN,
        }
        return kinds[test](column, *value)

    def rows(self, source, **query):
        return to_stream(self.scan(source, **query).to_arrow())

    def count(self, source, **query):
        return self.scan(source, **query).count()

    def extremes(self, source, columns):
        import pyarrow as pa
        import pyarrow.compute as pc

        rows = self.scan(source).select(*columns).to_arrow()
        found = [pc.min_max(rows[name]) for name in columns]
        named = {
            f"{end}_{name}": pa.array([both[end]])
            for name, both in zip(columns, found, strict=True)
            for end in ("min", "max")
        }
        return to_stream(pa.table(named))

    def insert(self, source):
        table = self.load(source)
        table.append(table.scan().to_arrow())

    def run(self, text):
        """A block of the manual. Returns what it prints."""
        with redirect_stdout(io.StringIO()) as output:
            exec(text, self.names)
        return output.getvalue()


class Polars(PyIceberg):
    def open(self, table, snapshot, where):
        import polars as pl

        frame = pl.scan_iceberg(table, snapshot_id=snapshot, storage_options=self.options(table))
        return frame.filter(self.condition(*where)) if where else frame

    def condition(self, column, test, *value):
        import polars as pl

        first, *inner = column.split(".")
        term = pl.col(first)
        for name in inner:
            term = term.struct.field(name)
        return OPERATORS[test](term, *value) if value else getattr(term, test.replace(" ", "_"))()

    def rows(self, source, **query):
        return to_stream(self.scan(source, **query).collect().to_arrow())

    def count(self, source, **query):
        import polars as pl

        return self.scan(source, **query).select(pl.len()).collect().item()

    def extremes(self, source, columns):
        import polars as pl

        terms = name_extremes(pl.col, columns)
        return to_stream(self.scan(source).select(terms).collect().to_arrow())

    def incremental(self, source, start, end=None):
        import polars as pl

        bounds = {"from_snapshot_id_exclusive": start, "to_snapshot_id_inclusive": end}
        table = self.load(source)
        frame = pl.scan_iceberg(table, **bounds, storage_options=self.options(table))
        return to_stream(frame.collect().to_arrow())

    def options(self, table):
        """It takes PyIceberg's by itself only if the metadata file is in the object store too."""
        options = {k: v for k, v in table.io.properties.items() if k.startswith("s3.")}
        return options if table.location().startswith("s3://") else None

    def insert(self, source):
        self.scan(source).collect().write_iceberg(self.load(source), mode="append")


class Daft(PyIceberg):
    def open(self, table, snapshot, where):
        import daft

        frame = daft.read_iceberg(table, snapshot_id=snapshot)
        return frame.where(self.condition(*where)) if where else frame

    def condition(self, column, test, *value):
        import daft

        first, *inner = column.split(".")
        term = daft.col(first)
        for name in inner:
            term = term[name]
        if value:
            return OPERATORS[test](term, daft.lit(*value))
        tests = {"is null": term.is_null, "is not null": term.not_null, "is nan": term.is_nan}
        return tests[test]()

    def count(self, source, **query):
        return self.scan(source, **query).count_rows()

    def extremes(self, source, columns):
        import daft

        return to_stream(self.scan(source).agg(*name_extremes(daft.col, columns)).to_arrow())

    def insert(self, source):
        self.scan(source).write_iceberg(self.load(source), mode="append")


def name_extremes(column, names):
    return [
        getattr(column(name), end)().alias(f"{end}_{name}")
        for name in names
        for end in ("min", "max")
    ]


class SqlEngine:
    """A subclass supplies `execute`, which gives tuples, `fetch`, `relation` and its literals."""

    NAN_TEST = "isnan"

    def select(self, what, source, where=None, snapshot=None, milliseconds=None):
        condition = f" WHERE {self.condition(*where)}" if where else ""
        return f"SELECT {what} FROM {self.relation(source, snapshot, milliseconds)}{condition}"

    def condition(self, column, test, *value):
        column = ".".join(map(self.quote, column.split(".")))
        if test == "is nan":
            return f"{self.NAN_TEST}({column})"
        return " ".join([column, test, *map(self.literal, value)])

    def quote(self, name):
        return f"`{name}`"

    def literal(self, value):
        if isinstance(value, str):
            return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"
        if isinstance(value, float):
            return f"CAST('{value}' AS double)"
        if isinstance(value, Decimal):
            return f"CAST('{value:f}' AS decimal(38, {-value.as_tuple().exponent}))"
        if isinstance(value, datetime):
            utc = value.astimezone(UTC).replace(tzinfo=None) if value.tzinfo else value
            return self.timestamp(utc.isoformat(" ", "microseconds"), bool(value.tzinfo))
        if isinstance(value, date):
            return self.date(value.isoformat())
        return self.binary(value) if isinstance(value, bytes) else str(value)

    def date(self, text):
        return f"DATE '{text}'"

    def binary(self, value):
        return f"unhex('{value.hex()}')"

    def rows(self, source, **query):
        return self.fetch(self.select("*", source, **query))

    def count(self, source, **query):
        return int(self.execute(self.select("count(*)", source, **query))[0][0])

    def extremes(self, source, columns):
        terms = [
            f"{end}({self.quote(name)}) AS {end}_{name}"
            for name in columns
            for end in ("min", "max")
        ]
        return self.fetch(self.select(", ".join(terms), source))

    def insert(self, source):
        table = self.relation(source)
        self.execute(f"INSERT INTO {table} SELECT * FROM {table}")

    def run(self, text):
        """A block of the manual. Returns the rows of its statements."""
        return "\n".join(str(self.execute(one)) for one in text.split(";\n") if one.strip())


class DuckDB(SqlEngine):
    """Each catalog has a database of its own. In a shared one, an `ATTACH` that was refused makes
    the next one fail too, and listing one catalog asks them all.
    """

    def __init__(self, s3):
        self.databases = {None: self.connect(s3)}
        self.db = self.databases[None]

    def connect(self, s3):
        import duckdb

        offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
        db = duckdb.connect(config=offline)
        for name in ("avro", "httpfs", "iceberg"):
            package = importlib.resources.files(f"duckdb_extension_{name}")
            db.load_extension(f"{package}/extensions/v{duckdb.__version__}/{name}.duckdb_extension")
        db.execute(
            f"CREATE SECRET minio (TYPE s3, KEY_ID '{s3['key']}', SECRET '{s3['secret']}', "
            f"ENDPOINT '{s3['endpoint'].removeprefix('http://')}', REGION '{REGION}', "
            "URL_STYLE 'path', USE_SSL false)"
        )
        return db

    def attach(self, name, uri, token, s3):
        self.db = self.databases[name] = self.connect(s3)
        login = f"TOKEN '{token}'" if token else "AUTHORIZATION_TYPE 'none'"
        self.execute(
            f"ATTACH '' AS {name} "
            f"(TYPE iceberg, ENDPOINT '{uri}', {login}, ACCESS_DELEGATION_MODE 'none')"
        )

    def run(self, text):
        self.db = self.databases[None]
        return super().run(text)

    def tables(self, catalog):
        self.db = self.databases[catalog]
        return [name for (name,) in self.execute(f'SHOW TABLES FROM {catalog}."default"')]

    def relation(self, source, snapshot=None, milliseconds=None):
        """Also chooses the database in which the statement will run."""
        self.db = self.databases[None if isinstance(source, str) else source[0]]
        if isinstance(source, str):
            return f"iceberg_scan('{source}')"
        name = f'{source[0]}."default".{source[1]}'
        if milliseconds:
            return f"{name} AT (TIMESTAMP => TIMESTAMP '{to_utc_text(milliseconds)}')"
        return f"{name} AT (VERSION => {snapshot})" if snapshot else name

    def quote(self, name):
        return f'"{name}"'

    def literal(self, value):
        if isinstance(value, str):
            return "'" + value.replace("'", "''") + "'"
        return super().literal(value)

    def timestamp(self, text, zoned):
        return f"TIMESTAMPTZ '{text}+00'" if zoned else f"TIMESTAMP '{text}'"

    def execute(self, statement):
        return self.db.execute(statement).fetchall()

    def fetch(self, statement):
        return to_stream(self.db.execute(statement).to_arrow_table())


class ClickHouse(SqlEngine):
    NAN_TEST = "isNaN"

    def __init__(self, s3):
        from chdb.session import Session

        self.s3 = s3
        self.session = Session()
        self.execute("SET allow_experimental_database_iceberg = 1")
        self.execute("SET output_format_arrow_string_as_string = 0")  # it has no binary type

    def attach(self, name, uri, token, s3):
        arguments = f"'{uri}/v1'"
        settings = "catalog_type = 'rest', warehouse = 'hudi', vended_credentials = 0"
        if s3["bucket"]:
            arguments += f", '{s3['key']}', '{s3['secret']}'"
            settings += f", storage_endpoint = '{s3['endpoint']}/{s3['bucket']}'"
        if token:
            settings += f", auth_header = 'Authorization: Bearer {token}'"
        self.execute(
            f"CREATE DATABASE {name} ENGINE = DataLakeCatalog({arguments}) SETTINGS {settings}"
        )

    def tables(self, catalog):
        return [
            row[0].removeprefix("default.") for row in self.execute(f"SHOW TABLES FROM {catalog}")
        ]

    def relation(self, source, snapshot=None, milliseconds=None):
        if not isinstance(source, str):
            return f"{source[0]}.`default.{source[1]}`"
        table, folder, file = source.partition(".hoodie/")
        settings = f"SETTINGS iceberg_metadata_file_path = '{folder}{file}'"
        if table.startswith("file://"):
            return f"icebergLocal('{table.removeprefix('file://')}', {settings})"
        url = table.replace("s3:/", self.s3["endpoint"])
        return f"icebergS3('{url}', '{self.s3['key']}', '{self.s3['secret']}', {settings})"

    def select(self, what, source, where=None, snapshot=None, milliseconds=None):
        statement = super().select(what, source, where)
        if milliseconds:
            return f"{statement} SETTINGS iceberg_timestamp_ms = {milliseconds}"
        return f"{statement} SETTINGS iceberg_snapshot_id = {snapshot}" if snapshot else statement

    def timestamp(self, text, zoned):
        return f"toDateTime64('{text}', 6, 'UTC')"

    def date(self, text):
        return f"toDate32('{text}')"

    def insert(self, source):
        self.execute("SET allow_experimental_insert_into_iceberg = 1")
        super().insert(source)

    def execute(self, statement):
        text = self.session.query(statement, "TabSeparated").bytes().decode()
        return [line.split("\t") for line in text.splitlines()]

    def fetch(self, statement):
        return self.session.query(statement, "ArrowStream").bytes()


class Spark(SqlEngine):
    # Tiny tables never repay generated code, the optimising compiler or a parallel collector.
    JAVA_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:ReservedCodeCacheSize=256m"

    def __init__(self, s3):
        from pyspark.sql import SparkSession

        settings = {
            "spark.master": "local[1]",
            "spark.driver.host": "127.0.0.1",
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.driver.extraClassPath": os.environ["ICEBERG_JARS"],
            "spark.driver.extraJavaOptions": f"{self.JAVA_OPTIONS} -Djava.io.tmpdir={os.getcwd()}",
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.sql.extensions": (
                "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions"
            ),
            "spark.sql.session.timeZone": "UTC",
            "spark.sql.shuffle.partitions": "1",
            "spark.sql.adaptive.enabled": "false",
            "spark.sql.codegen.wholeStage": "false",
        }
        self.spark = SparkSession.builder.config(map=settings).getOrCreate()
        self.spark.sparkContext.setLogLevel("ERROR")

    def attach(self, name, uri, token, s3):
        options = {
            "type": "rest",
            "uri": uri,
            "cache-enabled": "false",
            "client.region": REGION,
            "s3.endpoint": s3["endpoint"],
            "s3.path-style-access": "true",
            "s3.access-key-id": s3["key"],
            "s3.secret-access-key": s3["secret"],
        }
        self.spark.conf.set(f"spark.sql.catalog.{name}", "org.apache.iceberg.spark.SparkCatalog")
        for option, value in (options | ({"token": token} if token else {})).items():
            self.spark.conf.set(f"spark.sql.catalog.{name}.{option}", value)

    def tables(self, catalog):
        return [row[1] for row in self.execute(f"SHOW TABLES IN {catalog}.default")]

    def relation(self, source, snapshot=None, milliseconds=None):
        if isinstance(source, str):
            self.spark.read.format("iceberg").load(source).createOrReplaceTempView("static")
            return "static"
        name = f"{source[0]}.default.{source[1]}"
        if milliseconds:
            return f"{name} TIMESTAMP AS OF '{to_utc_text(milliseconds)}'"
        return f"{name} VERSION AS OF {snapshot}" if snapshot else name

    def timestamp(self, text, zoned):
        return f"TIMESTAMP '{text}Z'" if zoned else f"TIMESTAMP_NTZ '{text}'"

    def incremental(self, source, start, end=None):
        bounds = {"start-snapshot-id": start} | ({"end-snapshot-id": end} if end else {})
        return self.save(self.spark.read.options(**bounds).table(self.relation(source)))

    def execute(self, statement):
        return [tuple(row) for row in self.spark.sql(statement).collect()]

    def fetch(self, statement):
        return self.save(self.spark.sql(statement))

    def save(self, frame):
        """`toPandas` gets its Arrow stream in this way. It is twice as fast as a Parquet file."""
        from pyspark.java_gateway import local_connect_and_auth

        port, secret, server = frame._jdf.collectAsArrowToPython()
        stream, connection = local_connect_and_auth(port, secret)
        with stream, connection:
            connection.settimeout(None)
            data = stream.read()
        server.getResult()  # raises the query's error
        return data

    def configure(self, settings):
        for name, value in settings.items():
            self.spark.conf.set(name, value)


ENGINES = {
    kind.__name__.lower(): kind for kind in (PyIceberg, DuckDB, Polars, ClickHouse, Daft, Spark)
}


def serve(name, reply_descriptor):
    requests = sys.stdin.buffer
    engine = ENGINES[name](pickle.load(requests))
    with open(reply_descriptor, "wb") as replies:
        while requests.peek(1):
            call, arguments, options = pickle.load(requests)
            try:
                reply = getattr(engine, call)(*arguments, **options), None
            except BaseException as error:  # a panic in Rust is no Exception
                reply = None, f"{type(error).__name__}: {error}"
            pickle.dump(reply, replies)
            replies.flush()


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
