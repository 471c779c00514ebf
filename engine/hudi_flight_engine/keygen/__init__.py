"""The strings that identify a row: its record key, partition path and bucket."""

from hudi_flight_engine.keygen.buckets import Buckets, bucket_file_id, bucket_of_file
from hudi_flight_engine.keygen.generator import KeyGenerator
from hudi_flight_engine.keygen.kinds import generator_properties
from hudi_flight_engine.keygen.layout import check_layout
from hudi_flight_engine.keygen.path_values import partition_ranges, partition_values, sole_values

__all__ = [
    "Buckets",
    "KeyGenerator",
    "bucket_file_id",
    "bucket_of_file",
    "check_layout",
    "generator_properties",
    "partition_ranges",
    "partition_values",
    "sole_values",
]
