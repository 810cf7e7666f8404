"""Upgrades the rows of bad_samples.jsonl. It is a separate module so that a report can import it without torch."""


def upgraded_fault(row: dict[str, str]) -> dict[str, str]:
    """Returns a row of bad_samples.jsonl with its "kind" and "detail".

    Runs with run.json of format 1 wrote those two only as one text, the "cause".
    """
    kind, _, detail = row["cause"].partition(": ")
    if not detail:
        return row
    return {"kind": kind, "detail": detail} | row  # a newer row's own values win
