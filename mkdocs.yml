# `make docs` builds this into site/. The hook adds the README, the examples, the menu and the API reference.
site_name: evenbatch
strict: true  # any warning fails the build
use_directory_urls: false  # so that site/index.html works from the disk
hooks: [docs/site/hook.py]

validation:
  omitted_files: warn  # a page that the README's tables do not list
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from a server
extra_css: [docs/site/style.css]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [griffe_inherited_docstrings, docs/site/doctests.py]
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
