"""A Hudi table as an Iceberg table of format version 2, for engines that read only that.

Read `export` first. It lists the latest commits as Iceberg snapshots, with the columns of `schema`.
`slices` turns each file slice into data files and position deletes: a base file is named as it is
if `compatibility` allows that. `content_files` describes those files, and `manifests` lists them.
All that has to be written is kept by `derived_files`.
"""
