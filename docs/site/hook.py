"""Completes the site that MkDocs builds, and checks that every public name has a docstring.

The site has the repository's layout, so one relative link works in both. Run this file to list the names that lack a
docstring, without building anything. It reads the source and imports none of it.
"""

import logging
import re
import sys
from pathlib import Path

import griffe
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
log = logging.getLogger("mkdocs.hooks.evenbatch")


def on_files(files, config):
    """Lay the pages out as the repository does, and add the API reference and the menu."""
    site = Files([file for file in files if file.src_dir != config.docs_dir])  # the theme's own files
    for pattern in ("*.md", "LICENSE", "docs/*.md", "docs/*.png", "docs/site/*.css", "examples/*.py"):
        for path in sorted(ROOT.glob(pattern)):
            file = File(path.relative_to(ROOT).as_posix(), str(ROOT), config.site_dir, config.use_directory_urls)
            if path.suffix in ("", ".py"):
                file.dest_uri += ".txt"  # so that a browser shows it, and does not download it
            site.append(file)
    modules, reference = list(public_modules(_load())), []
    for name, text in _reference_pages(modules):
        site.append(File.generated(config, f"reference/{name}.md", content=text))
        reference.append({name: f"reference/{name}.md"})
    config.nav = [{"Home": "README.md"}, *_menu(), {"API reference": reference}]
    for fault in undocumented(modules):
        log.warning(fault)
    return site


def on_post_page(output, **_):
    """Drop the tooltips that give a type's private path."""
    return re.sub(r' title="[^"]*evenbatch[\w.]*\._[^"]+"', "", output)


def _menu():
    """A section for each table under the README's "Docs", named by its first heading, with a page for each row."""
    docs = (ROOT / "README.md").read_text(encoding="utf-8").partition("\n## Docs\n")[2]
    for section, rows in re.findall(r"^\| (.+?) \|.*\n\| --- .*\n((?:\|.*\n)+)", docs, re.MULTILINE):
        yield {section: [{title: path} for title, path in re.findall(r"^\| \[(.+?)]\((.+?)\)", rows, re.MULTILINE)]}


def _load():
    extensions = griffe.load_extensions("griffe_inherited_docstrings")
    return griffe.load("evenbatch", search_paths=[ROOT / "src"], extensions=extensions, allow_inspection=False)


def public_modules(module):
    """This module and those below it, but for private ones and packages that export nothing."""
    if module.exports or not module.is_init_module:
        yield module
    for name, inner in sorted(module.members.items()):
        if not inner.is_alias and inner.is_module and not name.startswith("_"):
            yield from public_modules(inner)


def _reference_pages(modules):
    """Each module's name and page. A name that several export is described in the first, and linked from the rest."""
    homes = {}
    for module in modules:
        summary = module.docstring.value.partition("\n")[0] if module.docstring else ""
        parts = [f"# {module.path}", summary.partition(". ")[0].removesuffix(".") + "."]  # the rest is for contributors
        for member in _exported(module):
            home = homes.setdefault(member.canonical_path, member.path)
            parts.append(f"::: {home}" if home == member.path else f"`{member.path}` is [`{home}`][{home}].")
        yield module.path, "\n\n".join(parts)


def _exported(module):
    return [module.members[str(name)] for name in module.exports or ()]


def undocumented(modules):
    """A line for each public module, name, method and property with no docstring. An override inherits its base's."""
    faults = {}
    for module in modules:
        if not module.exports:
            yield f"{module.path}: list its public names in __all__, or begin the module's name with an underscore"
        names = _exported(module)
        members = [member for name in names if name.is_class for member in name.all_members.values()]
        methods = [one for one in members if one.name[0] != "_" and (one.is_function or "property" in one.labels)]
        for one in [module, *names, *methods]:
            if not (one.docstring and one.docstring.value):
                place = f"src/{one.relative_package_filepath}:{one.lineno or 1}"
                faults.setdefault(one.canonical_path, f"{place}: {one.path} has no docstring")
    yield from faults.values()


if __name__ == "__main__":
    sys.exit("\n".join(undocumented(public_modules(_load()))) or None)
