"""Messages as Debezium and Kafka Connect write them."""

import base64
import json

UNCHANGED = "__debezium_unavailable_value"


def dumps(value):
    return json.dumps(value, separators=(",", ":")).encode()


def big_integer(number):
    """As Java's BigInteger.toByteArray, in base64."""
    size = (number if number >= 0 else ~number).bit_length() // 8 + 1
    return base64.b64encode(number.to_bytes(size, "big", signed=True)).decode()


def field(name, kind, logical=None, **more):
    return {"type": kind, "optional": True, "field": name, **more} | (
        {"name": logical} if logical else {}
    )


def decimal_field(name, precision, scale):
    parameters = {"scale": str(scale), "connect.decimal.precision": str(precision)}
    return field(name, "bytes", "org.apache.kafka.connect.data.Decimal", parameters=parameters)


def wrapped(payload, fields):
    return {"schema": {"type": "struct", "fields": fields}, "payload": payload}


def event(op, row, fields=None, key=("id",), before=None, **source):
    """A message's key and value. With `fields`, both have the Connect wrapper."""
    identity = {name: row[name] for name in key}
    payload = {
        "before": before or (dict.fromkeys(row) | identity if op == "d" else None),
        "after": None if op == "d" else row,
        "source": {"connector": "postgresql", "snapshot": str(op == "r").lower(), "lsn": 24023128}
        | source,
        "op": op,
        "ts_ms": 1773584730123,
    }
    if fields:
        images = [field(name, "struct", fields=fields) for name in ("before", "after")]
        payload = wrapped(payload, [*images, field("op", "string")])
        identity = wrapped(identity, [one for one in fields if one["field"] in key])
    return dumps(identity) if key else None, dumps(payload)


def tombstone(row, fields=None, key=("id",)):
    return event("d", row, fields, key)[0], None


def random_history(random, count, keys, fields=None):
    """Events on rows of (id, city, version, note), and the rows at the end by id."""
    rows, messages = {}, []
    for version in range(count):
        number = random.randrange(keys)
        row = {"id": number, "city": random.choice("abc"), "version": version}
        row["note"] = random.choice([f"note {version}", None])
        if number not in rows:
            messages.append(event(random.choice("cr"), row, fields))
        elif random.random() < 0.25:
            messages += [event("d", row, fields), tombstone(row, fields)][: random.randint(1, 2)]
            del rows[number]
            continue
        elif random.random() < 0.5:
            messages.append(event("u", row | {"note": UNCHANGED}, fields))
            row["note"] = rows[number]["note"]
        else:
            messages.append(event("u", row, fields))
        rows[number] = row
    return messages, rows


HISTORY_FIELDS = [
    field("id", "int32"),
    field("city", "string"),
    field("version", "int64"),
    field("note", "string"),
]
