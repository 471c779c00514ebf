"""The strings that identify a row: its record key, partition path and bucket."""

from hudi_flight_engine.keygen.buckets import Buckets, bucket_file_id, bucket_of_file
from hudi_flight_engine.keygen.generator import KeyGenerator, check_key_columns
from hudi_flight_engine.keygen.generator_types import generator_properties
from hudi_flight_engine.keygen.partition_paths import (
    constant_partition_values,
    partition_ranges,
    partition_values,
)

__all__ = [
    "Buckets",
    "KeyGenerator",
    "bucket_file_id",
    "bucket_of_file",
    "check_key_columns",
    "constant_partition_values",
    "generator_properties",
    "partition_ranges",
    "partition_values",
]
