"""The ports beside Flight's.

`port.py` is the HTTP port for clients, and `iceberg.py` the catalog on it. `monitor.py` opens the
ports for operators: metrics and health.
"""
