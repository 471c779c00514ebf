from tests.support.watching import eager  # noqa: F401
