"""HTML and SVG as trees, in which a string can only ever be text."""

from collections.abc import Iterable
from typing import Literal, TypeAlias
from xml.etree.ElementTree import Element, tostring

from meshloom.inspection.text_table import printable

Content: TypeAlias = "Element | str | Iterable[Content] | None"


def _append(parent: Element, content: Content) -> None:
    if isinstance(content, Element):
        parent.append(content)
    elif isinstance(content, str):
        text = "\n".join(map(printable, content.split("\n")))
        if len(parent):
            parent[-1].tail = (parent[-1].tail or "") + text
        else:
            parent.text = (parent.text or "") + text
    else:
        for item in content or ():
            _append(parent, item)


def _value(given: object) -> str:
    return f"{given:.2f}".rstrip("0").rstrip(".") if isinstance(given, float) else str(given)


def tag(kind: str, /, *content: Content, **attributes: object) -> Element:
    """`font_size` is written `font-size`, and `class_` is `class`. None leaves one out."""
    given = ((name.rstrip("_").replace("_", "-"), value) for name, value in attributes.items())
    element = Element(kind, {name: printable(_value(v)) for name, v in given if v is not None})
    _append(element, content)
    return element


def serialized(element: Element, method: Literal["html", "xml"]) -> str:
    return tostring(element, encoding="unicode", method=method)
