"""A table's timeline, and the files and schema that it gives the table at any time.

Each module builds on those before it:

- `table_properties` loads the configuration, which says where the timeline is.
- `instants` lists the active timeline. `commit_metadata` and `plans` are what its files hold.
- `archive` has the older instants, and `history` joins it with the active timeline.
- `times` parses and formats instant times, and finds their time zone.
- `file_system_view` sorts the committed files into file groups and file slices.
- `state` keeps all of that up to date from one request to the next.
- `snapshot` is the table as a chosen set of commits left it, now or at an earlier time.
- `retention` says which snapshots must stay readable.

Read `snapshot` first, since it is what the rest of the engine works with.
"""
