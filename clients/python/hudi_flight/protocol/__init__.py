"""The wire format, which the client and the server share. It is not part of the public API.

Start with `requests`, which has a dataclass for each request. `codec` converts those to and from
JSON. Nothing here imports Flight, so the server's core can use it with any transport.
"""
