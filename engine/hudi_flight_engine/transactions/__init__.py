"""Transactions over the tables of a warehouse, with snapshot isolation. Start at `manager`.

They are optimistic. A transaction holds no lock until it commits, and all that it has done lies in
storage, so any server can go on with it.

1. Its first read of a table chooses a snapshot that agrees with those chosen before (`snapshots`),
   and adds that to the transaction's `log`.
2. Its writes go to a private `workspace` on top of that snapshot, where its later reads find them.
3. Its `commit` works out each workspace's `net_changes`, checks that no other writer has changed
   those rows, and writes them to the tables as they are by then.

`table_handle` has the `Table` through which a transaction reads and writes.
"""
