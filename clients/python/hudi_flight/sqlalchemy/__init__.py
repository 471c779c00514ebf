"""The SQLAlchemy dialect `hudi+flight://`, which SQLAlchemy finds through an entry point.

`dialect` connects and holds transactions, over the PEP 249 driver in `dbapi`. `compiler` writes the
SQL, `types` converts values, and `reflection` reads the catalog.
"""

from hudi_flight.sqlalchemy.dialect import HudiDialect
from hudi_flight.sqlalchemy.types import Nested

__all__ = ["HudiDialect", "Nested"]
