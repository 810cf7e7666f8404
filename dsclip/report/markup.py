"""HTML in which users' text stays text."""

from html import escape


def head(title: str) -> str:
    """The start of a page that can run no script and fetch nothing. `title` is a whole element."""
    return f"""<!doctype html><html lang="en"><meta charset="utf-8">{title}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"""


def tag(name: str, text: object = "", **attributes: str) -> str:
    """An element, with its text and attributes escaped."""
    written = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    return f"<{name}{written}>" + ("" if name == "img" else f"{escape(str(text))}</{name}>")


def jpeg_tag(base64: str, **attributes: str) -> str:
    """An image that is inside the page."""
    return tag("img", src=f"data:image/jpeg;base64,{base64}", alt="", **attributes)
