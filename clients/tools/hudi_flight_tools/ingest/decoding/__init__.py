"""Message bytes to Arrow rows, in bulk. Knows neither the broker nor the server.

Each step takes many messages and either reads them all or raises `BadMessageError`.
"""
