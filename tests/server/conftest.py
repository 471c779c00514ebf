from tests.support.certificates import pem
from tests.support.server import name, warehouse, wire
from tests.support.sql import sql

__all__ = ["name", "pem", "sql", "warehouse", "wire"]
