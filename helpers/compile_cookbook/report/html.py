"""Reports as HTML that needs no style sheet and suits a light or a dark page.

Text takes the page's colour, and lines and backgrounds are translucent grey.
"""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from ..core.system.text import printable
from . import checklist, events, facts, plot, standing
from .sentences import cause
from .timing import plots as timing_plots
from .timing import tables as timing_tables


def _escape(value: object) -> Markup:
    """Escape HTML, and keep Jupyter from typesetting text between dollar signs as maths."""
    if isinstance(value, Markup):
        return value
    return escape(printable(str(value))).replace("$", Markup("<span>$</span>"))


_templates = Environment(
    loader=PackageLoader(str(__package__)),
    autoescape=True,
    finalize=_escape,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {"cause": cause, "checklist": checklist, "facts": facts, "plot": plot}
_templates.globals |= {"standing": standing, "plots": timing_plots, "tables": timing_tables}
_templates.globals["events"] = events


def render(template: str, **values: object) -> str:
    return _templates.get_template(template).render(values)
