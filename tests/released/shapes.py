"""Describes every message that outlives an upgrade, and finds the changes that a released Sojourn would not survive.

A type is a line of text, in which `<name>` stands for a record. Records are matched by their place in a message, since
the name of a nested record is not sent.
"""

import importlib
import re
import types
import typing
from enum import Enum

import msgspec

from sojourn.feeds import records as feed_records
from sojourn.model.reasons import ReasonCode
from sojourn.packets import frames
from sojourn.rpc import envelope
from sojourn_migrator.stream import pieces

# The keys are the labels under which the releases' samples list the messages, so they stay when code moves.
# A user helper's requests are left out, since a helper never outlives the migrator that started it.
REQUESTS = {
    "sojourn.joining": ["sojourn.messages.joining"],
    "sojourn.messages": [f"sojourn.messages.{name}" for name in ("commands", "orders", "reports", "task_requests")],
    "sojourn_migrator.checkpoint.requests": ["sojourn_migrator.messages.checkpoints"],
    "sojourn_migrator.handshake": ["sojourn_migrator.messages.migration"],
    "sojourn_migrator.home": ["sojourn_migrator.home.control", "sojourn_migrator.messages.homes"],
    "sojourn_migrator.keeper.protocol": ["sojourn_migrator.messages.keeper"],
    "sojourn_migrator.network.probe": ["sojourn_migrator.host.network_check"],
}
OTHERS = {
    "sojourn.feeds.records.News": feed_records.FeedUpdate,
    "sojourn.feeds.records.Snapshot": feed_records.FeedSnapshot,
    "sojourn.packets.frames.Outcome": frames.PacketResult,
    "sojourn.rpc.Request": envelope.RequestEnvelope,
    "sojourn.rpc.Response": envelope.ResponseEnvelope,
    "sojourn_migrator.stream.pieces.Header": pieces.ChunkHeader,
}
_RECORD = re.compile(r"<([\w.]+)>")
_LIMITS = ("gt", "ge", "lt", "le", "pattern", "min_length", "max_length")


def present():
    """Return the messages of the Sojourn that is imported, and the records in them."""
    messages, records = {}, {}
    for label, modules in REQUESTS.items():
        for kind in (kind for module in modules for kind in _subclasses(module, envelope.Call)):
            reply = typing.get_args(kind.__orig_bases__[0])[0]
            messages[f"{label}.{kind.wire_name}"] = f"{describe(kind, records)} -> {describe(reply, records)}"
    for kind in _subclasses(frames.__name__, frames.WorkerMessage):
        messages[f"sojourn.packets.frames.{kind.__struct_config__.tag}"] = describe(kind, records)
    messages |= {label: describe(kind, records) for label, kind in OTHERS.items()}
    return {"messages": dict(sorted(messages.items())), "records": dict(sorted(records.items()))}


def _subclasses(module, base):
    importlib.import_module(module)
    return [kind for kind in base.__subclasses__() if kind.__module__ == module]


def describe(kind, records):
    """Return a type as text, and add the records in it to `records`."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        limits = (f"{name}={value}" for name in _LIMITS if (value := getattr(parts[1], name)) is not None)
        return f"{describe(parts[0], records)}({', '.join(limits)})"
    if origin is typing.Literal:
        return f"one of {sorted(parts)}"
    if origin in (typing.Union, types.UnionType):
        return " | ".join(describe(part, records) for part in parts)
    if origin:
        return f"{origin.__name__}[{', '.join('...' if part is ... else describe(part, records) for part in parts)}]"
    if kind in (None, types.NoneType):
        return "None"
    if kind is ReasonCode:  # It accepts any text, so a later release can add codes.
        return "str"
    if issubclass(kind, Enum):
        return f"one of {sorted(member.value for member in kind)}"
    if not issubclass(kind, msgspec.Struct):
        return kind.__name__
    if (name := f"{kind.__module__}.{kind.__name__}") not in records:
        config = kind.__struct_config__
        records[name] = record = {"fields": {}, "defaults": {}}
        record |= {key: value for key in ("array_like", "forbid_unknown_fields") if (value := getattr(config, key))}
        record |= {} if config.tag is None else {"tag": config.tag}
        for field in msgspec.structs.fields(kind):
            record["fields"][field.encode_name] = describe(field.type, records)
            if not field.required:
                default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
                record["defaults"][field.encode_name] = _default(default)
    return f"<{name}>"


def _default(value):
    """A record that is a default is described by what is not its own default, since it may gain fields too."""
    if isinstance(value, msgspec.Struct):
        fields = (field for field in msgspec.structs.fields(value) if getattr(value, field.name) != field.default)
        return repr({field.encode_name: _default(getattr(value, field.name)) for field in fields})
    if isinstance(value, msgspec.Raw):
        return repr(bytes(value))
    return repr(msgspec.to_builtins(value, builtin_types=[bytes], order="deterministic"))


def breaks(released, now):
    """Return a sentence for each change that is more than a new message, or a new field with a default."""
    found, compared = [], set()

    def compare_types(place, old, new):
        if _RECORD.sub("<>", old) != _RECORD.sub("<>", new):
            found.append(f"{place} was {old}, and is {new}.")
            return
        for pair in zip(_RECORD.findall(old), _RECORD.findall(new), strict=True):
            if pair not in compared:
                compared.add(pair)
                compare_records(pair[1], released["records"][pair[0]], now["records"][pair[1]])

    def compare_records(name, old, new):
        for key in ("array_like", "forbid_unknown_fields", "tag"):
            if old.get(key) != new.get(key):
                found.append(f"{name} has another {key}.")
        if old.get("array_like") and list(new["fields"])[: len(old["fields"])] != list(old["fields"]):
            found.append(f"{name} is sent as an array, so it can gain fields only at its end.")
        for field, kind in old["fields"].items():
            if field not in new["fields"]:
                found.append(f"{name} has lost its field {field}.")
                continue
            compare_types(f"{name}.{field}", kind, new["fields"][field])
            if field in old["defaults"] and old["defaults"][field] != new["defaults"].get(field):
                found.append(f"{name}.{field} no longer has the default {old['defaults'][field]}.")
        for field in sorted(new["fields"].keys() - old["fields"].keys() - new["defaults"].keys()):
            found.append(f"{name}.{field} is new, and has no default.")

    for message, shape in released["messages"].items():
        if message in now["messages"]:
            compare_types(message, shape, now["messages"][message])
        else:
            found.append(f"{message} has gone.")
    return found
