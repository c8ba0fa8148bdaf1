"""Building XML from plain values."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring


def add_element(parent: Element, tag: str, /, **attributes: object) -> Element:
    """Append a child with those `attributes` that are not None."""
    return SubElement(parent, tag, {k: str(v) for k, v in attributes.items() if v is not None})


def add_children(parent: Element, /, **values: object) -> None:
    """Append a child for each value. A dict becomes nested elements, and a list repeats the tag."""
    for tag, value in values.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                add_children(SubElement(parent, tag), **item)
            else:
                SubElement(parent, tag).text = str(item)


def serialize_xml(root: Element, doctype: str = "") -> str:
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{doctype}{tostring(root, "unicode")}\n'
