"""What the bytes of a ticket or a descriptor ask for."""

from pyarrow import flight

from hudi_flight.protocol.requests import ReadRequest
from hudi_flight_engine.errors import InvalidRequestError


def read_of_ticket(raw: bytes) -> ReadRequest:
    """A JSON request, or a bare table name."""
    return (
        ReadRequest.decode(raw) if raw.lstrip().startswith(b"{") else ReadRequest(table=_text(raw))
    )


def read_of_descriptor(descriptor: flight.FlightDescriptor) -> ReadRequest:
    name = table_of_path(descriptor)
    return read_of_ticket(descriptor.command or b"") if name is None else ReadRequest(table=name)


def table_of_path(descriptor: flight.FlightDescriptor) -> str | None:
    """The table that a path descriptor names; None for a command."""
    if descriptor.descriptor_type != flight.DescriptorType.PATH:
        return None
    return _text(b".".join(descriptor.path or ()))


def size_of(descriptor: flight.FlightDescriptor) -> int:
    return len(descriptor.command or b"") + sum(len(part) + 1 for part in descriptor.path or ())


def _text(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        raise InvalidRequestError("expected a JSON request or a table name, in UTF-8") from None
