"""HFile, the sorted key-value format of Hudi's metadata table.

Read `layout` first: it describes the parts of a file, which `reader` and `writer` put to use.
Both HBase's files (Hudi 0.x) and those of Hudi's own writer can be read.
"""
