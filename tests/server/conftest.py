from tests.support.server import name, warehouse, wire
from tests.support.sql import sql

__all__ = ["name", "sql", "warehouse", "wire"]
