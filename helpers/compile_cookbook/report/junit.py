"""JUnit XML, which CI services display."""

import re
from xml.etree import ElementTree

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def add_suite(root: ElementTree.Element, name: str, seconds: float) -> ElementTree.Element:
    suite = ElementTree.SubElement(root, "testsuite", name=_NOT_XML.sub("?", name))
    suite.set("time", str(seconds))
    return suite


def add_case(
    suite: ElementTree.Element, name: str, seconds: float, mark: str | None, message: str
) -> None:
    """Add a test case. `mark` is "failure", "error" or "skipped", or None if it passed."""
    label, message = suite.attrib["name"], _NOT_XML.sub("?", message)
    case = ElementTree.SubElement(suite, "testcase", classname=label, name=_NOT_XML.sub("?", name))
    case.set("time", str(seconds))
    if mark:
        ElementTree.SubElement(case, mark, message=message).text = message
    else:
        ElementTree.SubElement(case, "system-out").text = message


def document(root: ElementTree.Element) -> str:
    """Fill in the counts of tests and failures, and return the XML as text."""
    counted = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for element in (root, *root):
        for attribute, tag in counted.items():
            element.set(attribute, str(len(list(element.iter(tag)))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
