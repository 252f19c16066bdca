"""What other layers need of this package, and users do not."""

from evenbatch.sampler._batch_sampler import check_ranks_agree, sample_count, samples_in, sizes_hash
from evenbatch.sampler._draws import Draws
from evenbatch.sampler._fingerprint import fingerprint, same_samples
from evenbatch.sampler._iterables import resumes_exactly, workers_of
from evenbatch.sampler._measure import size_of
from evenbatch.sampler._mixture import first_steps
from evenbatch.sampler._ranks import find_place
from evenbatch.sampler._recent_targets import RecentTargets, recent_targets
from evenbatch.sampler._state import with_fingerprint
from evenbatch.sampler._stream import position_of
from evenbatch.sampler._weights import Weights
