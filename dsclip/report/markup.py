"""Builds HTML in which users' text is always escaped."""

from html import escape


def head(title_element: str) -> str:
    """Returns the start of a page that can run no script and fetch nothing."""
    return f"""<!doctype html><html lang="en"><meta charset="utf-8">{title_element}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"""


def tag(name: str, text: object = "", **attributes: str) -> str:
    """Returns an element with its text and attributes escaped. Write `class_` for the attribute `class`."""
    attribute_text = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    opening_tag = f"<{name}{attribute_text}>"
    return opening_tag if name == "img" else f"{opening_tag}{escape(str(text))}</{name}>"


def jpeg_tag(base64: str, **attributes: str) -> str:
    """Returns an <img> element that embeds this base64-encoded JPEG."""
    return tag("img", src=f"data:image/jpeg;base64,{base64}", alt="", **attributes)
