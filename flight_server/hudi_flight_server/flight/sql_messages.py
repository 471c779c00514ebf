"""The protobuf messages of Flight SQL, with the fields that this server uses.

They are declared here because no package has them, and code from protoc ties down the runtime.
"""

from typing import Any

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError

ProtoMessage = Any
"""A decoded message. Its class is made at run time, so type checkers cannot know it."""

_PACKAGE = "arrow.flight.protocol.sql"
_Field = descriptor_pb2.FieldDescriptorProto
_TABLE = {"catalog": (1, "string"), "db_schema": (2, "string"), "table": (3, "string")}
_SCHEMAS = {"catalog": (1, "string"), "db_schema_filter_pattern": (2, "string")}
_STATEMENT = {"query": (1, "string"), "transaction_id": (2, "string")}
_HANDLE = {"handle": (1, "bytes")}
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "CommandGetSqlInfo": {"info": (1, "repeated uint32")},
    "CommandGetXdbcTypeInfo": {"data_type": (1, "int32")},
    "CommandGetCatalogs": {},
    "CommandGetDbSchemas": _SCHEMAS,
    "CommandGetTables": {
        **_SCHEMAS,
        "table_name_filter_pattern": (3, "string"),
        "table_types": (4, "repeated string"),
        "include_schema": (5, "bool"),
    },
    "CommandGetTableTypes": {},
    "CommandGetPrimaryKeys": _TABLE,
    "CommandGetExportedKeys": _TABLE,
    "CommandGetImportedKeys": _TABLE,
    "CommandGetCrossReference": {},
    "CommandStatementQuery": _STATEMENT,
    "CommandStatementUpdate": _STATEMENT,
    "CommandPreparedStatementQuery": _HANDLE,
    "CommandPreparedStatementUpdate": _HANDLE,
    "TicketStatementQuery": _HANDLE,
    "TableDefinitionOptions": {"if_not_exist": (1, "int32"), "if_exists": (2, "int32")},
    "Option": {"key": (1, "string"), "value": (2, "string")},
    "CommandStatementIngest": {
        "table_definition_options": (1, "TableDefinitionOptions"),
        "table": (2, "string"),
        "schema": (3, "string"),
        "catalog": (4, "string"),
        "temporary": (5, "bool"),
        "transaction_id": (6, "string"),
        "options": (1000, "repeated Option"),
    },
    "DoPutUpdateResult": {"record_count": (1, "int64")},
    "DoPutPreparedStatementResult": _HANDLE,
    "ActionCreatePreparedStatementRequest": _STATEMENT,
    "ActionCreatePreparedStatementResult": {
        **_HANDLE,
        "dataset_schema": (2, "bytes"),
        "parameter_schema": (3, "bytes"),
        "is_update": (4, "bool"),
    },
    "ActionBeginTransactionRequest": {},
    "ActionBeginTransactionResult": {"transaction_id": (1, "string")},
    "ActionEndTransactionRequest": {"transaction_id": (1, "string"), "action": (2, "int32")},
    "ActionCancelQueryRequest": {"info": (1, "bytes")},
    "ActionCancelQueryResult": {"result": (1, "int32")},
    # These belong to Flight itself, and travel with no wrapper.
    "CancelFlightInfoRequest": {"info": (1, "bytes")},
    "StatusResult": {"status": (1, "int32")},
    "OptionValue": {"string_value": (1, "string")},
    "SessionOption": {"key": (1, "string"), "value": (2, "OptionValue")},
    "SessionOptions": {"options": (1, "repeated SessionOption")},
}
"""The fields of each message, with their numbers and types.

A `transaction_id` is declared as text, since ours are. On the wire that is the same as bytes.
"""


def _build_classes() -> dict[str, type[ProtoMessage]]:
    # In proto2, every field tells whether it was sent. The bytes are those of proto3.
    file = descriptor_pb2.FileDescriptorProto(name="sql.proto", package=_PACKAGE, syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, declaration) in fields.items():
            repeated, _, kind = declaration.rpartition(" ")
            label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
            else:
                field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return {name: classes[f"{_PACKAGE}.{name}"] for name in _MESSAGES}


_CLASSES = _build_classes()


def encode_message(name: str, **fields: object) -> bytes:
    """Encode a bare message, as the replies of a DoPut and Flight's own messages are sent."""
    return bytes(_CLASSES[name](**fields).SerializeToString())


def pack(name: str, **fields: object) -> bytes:
    """Encode a message inside an `Any`, as commands, tickets and the bodies of actions are sent."""
    url = f"type.googleapis.com/{_PACKAGE}.{name}"
    return any_pb2.Any(type_url=url, value=encode_message(name, **fields)).SerializeToString()


def decode_message(name: str, raw: bytes) -> ProtoMessage:
    """Decode a bare message."""
    try:
        message = _CLASSES[name].FromString(raw)
    except DecodeError:
        raise InvalidRequestError(f"the {name} is malformed") from None
    for field, value in message.ListFields():
        if field.type == _Field.TYPE_STRING and isinstance(value, bytes):
            raise InvalidRequestError(f"the {field.name} of the {name} is not UTF-8")
    return message


def unpack(raw: bytes, expected: str | None = None) -> tuple[str, ProtoMessage]:
    """Decode a message inside an `Any`, and return its name with it."""
    try:
        wrapper = any_pb2.Any.FromString(raw)
    except DecodeError:
        raise InvalidRequestError("the Flight SQL message is malformed") from None
    name = wrapper.type_url.rpartition(".")[2]
    if expected not in (None, name):
        raise InvalidRequestError(f"expected an {expected}")
    if name not in _CLASSES:
        raise UnsupportedError(
            f"the Flight SQL message {name} is not supported; use a statement in SQL"
        )
    return name, decode_message(name, wrapper.value)
