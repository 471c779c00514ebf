"""Operations on Arrow data that pyarrow lacks, or does slowly. Nothing here knows of Hudi.

Read `arrays` first: it takes, splits and groups tables. `binary` builds and takes apart arrays of
byte strings for the file formats, and `hashing` hashes whole columns of strings.
"""
