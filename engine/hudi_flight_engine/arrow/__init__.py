"""Operations on Arrow data that pyarrow lacks, or does slowly. Nothing here knows of Hudi.

Read `arrays` first: it takes, splits and groups tables. `binary` builds, takes apart and hashes
arrays of bytes and text.
"""
