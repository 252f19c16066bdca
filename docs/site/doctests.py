"""Shows a docstring's >>> examples as code. Markdown would take them for quotations."""

import re

import griffe


class FenceDoctests(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^>>> .*(?:\n.+)*", "```pycon\n\\g<0>\n```", obj.docstring.value)
