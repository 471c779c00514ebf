"""Hudi's metadata table: a merge-on-read table, inside the data table, that lists its files.

Once a table has one, Spark no longer lists folders and misses any commit that it lacks.
"""

from hudi_flight_engine.metadata.metadata_table import MetadataTable

__all__ = ["MetadataTable"]
