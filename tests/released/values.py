"""What a sample holds, in the form in which values.json has it."""

import json

import msgspec


def plain(value):
    """Return records as JSON has them. Bytes are in base64, and durations and sizes are numbers."""
    return json.loads(msgspec.json.encode(value, enc_hook=lambda quantity: quantity + 0))


def without_additions(found, written):
    """Return `found` without the fields that its records have gained since `written` was written."""
    if isinstance(found, dict) and isinstance(written, dict):
        return {key: without_additions(found[key], written[key]) for key in written if key in found}
    # A record that is sent as an array gains its fields at the end, and their defaults are zero or empty.
    if isinstance(found, list) and isinstance(written, list) and not any(found[len(written) :]):
        return [without_additions(*pair) for pair in zip(found, written, strict=False)]
    return found
