"""What other layers need of this package, and users do not."""

from evenbatch.tasks.speech._audio import Recording, measure
from evenbatch.tasks.speech._augmentation import at_speed, drawn_noise, mixed
from evenbatch.tasks.speech._characters import normalised, tokenized
from evenbatch.tasks.speech._corpora import (
    Shards,
    audio_files,
    expanded,
    files_of,
    json_lines,
    manifest_records,
    served,
    utterances_in,
    write_records,
)
from evenbatch.tasks.speech._inputs import expand, label_of, utterances_of
from evenbatch.tasks.speech._labelling import inputs_of, raise_failures, write_labels
from evenbatch.tasks.speech._model import load_for_stored_run
from evenbatch.tasks.speech._semi_sorted import semi_sorted
from evenbatch.tasks.speech._subtitles import subtitle_names
from evenbatch.tasks.speech._task import StoredRunTask
from evenbatch.tasks.speech._transcribe import scored, transcripts_of
from evenbatch.tasks.speech._utterance import Utterance, audio_key, audio_of, named, within, without
