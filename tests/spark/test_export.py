import pyarrow as pa

from hudi_flight.protocol.requests import ExportRequest
from hudi_flight_server.core.export.destination import ExportDestination
from hudi_flight_server.core.export.job import ExportJob

ROWS = pa.table({"id": [1, 2, 3], "note": ["é", None, "a,b"], "part": ["a/b=c", "50% x", None]})


def test_spark_reads_an_export(spark, tmp_path):
    for format, codec in {"parquet": "zstd", "json": "gzip", "csv": None}.items():
        folder = tmp_path / format
        request = ExportRequest(
            table="", to="", format=format, compression=codec, partition_by=["part"]
        )
        with ExportJob(request, ExportDestination(str(folder), "", {})) as job:
            job.add(ROWS.to_batches()[0])
            job.commit("now")
        spark.sql(
            "CREATE OR REPLACE TEMPORARY VIEW exported (id BIGINT, note STRING, part STRING) "
            f"USING {format} OPTIONS (path '{folder}', header 'true')"
        )
        found = spark.sql("SELECT id, note, part FROM exported")
        assert found.sort_by("id").to_pydict() == ROWS.to_pydict()
