"""The commit protocol: the one way in which writes and services change a table.

Read `inflight` first. It takes one instant from requested to completed, in these steps:

1. The caller plans its work on a snapshot, with no lock.
2. `begin_commit` takes the lock, checks for conflicts, reserves an instant time, and writes the
   heartbeat, the markers, and the requested and inflight files.
3. The caller writes the data files.
4. `InflightCommit.commit` takes the lock, checks for conflicts again, and logs an intent: it swaps
   into the lock file every file that remains to be written, with its bytes. This is the point of
   no return, and it fails for a holder that has lost its lease.
5. It applies the intent, which writes the completed instant and so makes the commit visible. If
   the holder dies first, the next holder of the lock applies it.

Cleans, savepoints and changes of properties are logged and applied in the same way.
"""
