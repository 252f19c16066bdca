"""An import-linter contract: a package is entered through its `__init__` or its `_internal` alone."""

from importlinter import Contract, ContractCheck, fields, output


class OneWayIn(Contract):
    """`groups` only hold other packages, each of which may be entered. Every module of an `open` one may be."""

    groups = fields.ListField(subfield=fields.StringField())
    open = fields.StringField()

    def check(self, graph, verbose):
        broken = [
            f"{importer} -> {imported}"
            for importer in sorted(graph.modules)
            for imported in sorted(graph.find_modules_directly_imported_by(importer))
            if not self.allows(importer, imported)
        ]
        return ContractCheck(kept=not broken, metadata={"broken": broken})

    def allows(self, importer, imported):
        if f"{imported}.".startswith(f"{self.open}."):
            return True
        parts = imported.split(".")
        for depth in range(1, len(parts)):
            package, child = ".".join(parts[:depth]), parts[depth]
            inside = f"{importer}.".startswith(f"{package}.")
            if not (inside or child == "_internal" or (package in self.groups and not child.startswith("_"))):
                return False
        return True

    def render_broken_contract(self, check):
        for line in check.metadata["broken"]:
            output.print_error(f"{line}: import the package, or its _internal")
