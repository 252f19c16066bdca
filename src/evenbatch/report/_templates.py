"""Fill in a package's `_page.html`. Every value is escaped, so users' text stays text."""

from typing import Any

import jinja2


def rendered(package: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("_page.html").render(**values)
