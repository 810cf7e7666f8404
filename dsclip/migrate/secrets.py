"""Earlier releases recorded a source with any credentials in it. These functions redact such records on reading."""

from typing import Any

from dsclip.utils.redaction import public_name, redacted_text


def redacted(record: Any) -> Any:
    """Returns a copy of a JSON value, such as a run's summary or a bad sample's row, without any credentials."""
    if isinstance(record, dict):
        return {key: redacted(value) for key, value in record.items()}
    if isinstance(record, list):
        return list(map(redacted, record))
    if not isinstance(record, str):
        return record
    scheme, separator, _ = record.partition("://")
    is_one_url = bool(separator) and " " not in scheme  # as opposed to a sentence that quotes a URL
    return public_name(record) if is_one_url else redacted_text(record)


def redacted_row(row: dict[str, Any]) -> dict[str, Any]:
    """Returns a line of an index's samples.jsonl, without any credentials."""
    redacted_fields = {name: redacted(row[name]) for name in ("source", "cause", "detail") if name in row}
    return redacted_columns(row | redacted_fields)


def redacted_columns(row: dict[str, Any]) -> dict[str, Any]:
    """Returns a line of an index's samples.jsonl, without credentials in its "source" column.

    A sample that `dsclip pack` wrote has the columns "source" and "key", which name what it was packed from.
    """
    columns = row.get("columns", {})
    if not columns.keys() >= {"source", "key"}:
        return row
    return row | {"columns": columns | {"source": redacted(columns["source"])}}
