"""What other layers need of this package, and users do not."""

from evenbatch.tasks.speech._manifest import records_in, utterances_in, within, without, write_records

__all__ = ["records_in", "utterances_in", "within", "without", "write_records"]
