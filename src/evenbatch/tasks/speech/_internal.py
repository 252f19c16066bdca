"""What other layers need of this package, and users do not."""

from evenbatch.tasks.speech._characters import normalised, tokenized
from evenbatch.tasks.speech._manifest import audio_of, manifest_records, utterances_in, within, without, write_records
from evenbatch.tasks.speech._semi_sorted import semi_sorted
