"""The Jinja environment of the pages that share the report's style and macros."""

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, Template

from stillroom.report.table import format_difference, format_metric


def load_template(package: str, name: str) -> Template:
    """Return the template `name` of `package`. It can include the report's templates, and escapes every value."""
    loader = ChoiceLoader([PackageLoader(package, ""), PackageLoader("stillroom.report", "")])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters |= {
        "percent": "{:.1%}".format,
        "count": "{:,.0f}".format,
        "metric": lambda value, name: format_metric(name, value),
        "difference": lambda value, name: format_difference(name, value),
    }
    return environment.get_template(name)
