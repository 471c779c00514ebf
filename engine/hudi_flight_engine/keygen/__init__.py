"""Key generation: the record key, the partition path and the bucket of each row.

Hudi identifies a row by two strings that it derives from the row's columns, such as the record key
`id:7,line:2` and the partition path `city=oslo`. The Java class that does so is the table's *key
generator*. This package reproduces Hudi's built-in ones exactly, since a string that differs by one
character is another row.

Read `generator` first.
"""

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
