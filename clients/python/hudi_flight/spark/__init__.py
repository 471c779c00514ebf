"""A data source for PySpark 4 that reads and writes through hudi-flight servers, with no Hudi jar.

>>> spark.dataSource.register(HudiFlightDataSource)
>>> spark.read.format("hudi_flight").option("url", "grpc://a:8815,grpc://b:8815").load("trips")

To read the source, start with `_source`, which parses the options and picks a reader or a writer.
"""

from hudi_flight.spark._source import HudiFlightDataSource

__all__ = ["HudiFlightDataSource"]
