"""The adapter's version, where dbt looks for it."""

from importlib import metadata

version = metadata.version("hudi-flight")
