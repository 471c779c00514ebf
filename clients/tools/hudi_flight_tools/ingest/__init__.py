"""Copies a Kafka topic into a table exactly once, as a client of a server."""
