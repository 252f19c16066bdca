"""What other layers need of this package, and users do not."""

from evenbatch.sampler._choose import sampler_for
from evenbatch.sampler._codec import kind_of_state
from evenbatch.sampler._draws import Draws
from evenbatch.sampler._foreign_options import NOT_FOR_EPOCHS, NOT_FOR_MIXTURES, NOT_FOR_STREAMS
from evenbatch.sampler._index_sampler import IndexSampler, check_ranks_agree, group_of, is_real, sample_count
from evenbatch.sampler._interface import Sampler, recent_targets
from evenbatch.sampler._measure import size_of
from evenbatch.sampler._ranks import RankGroup, find_ranks
from evenbatch.sampler._recent_targets import RecentTargets
from evenbatch.sampler._weights import Weights
from evenbatch.sampler.epoch._internal import sizes_hash, with_fingerprint
from evenbatch.sampler.mixture._internal import MaxPasses, first_steps
from evenbatch.sampler.stream._internal import (
    fingerprint,
    position_of,
    resumes_exactly,
    same_samples,
    shards_of_datasets_stream,
    unchanged,
    worker_options,
    workers_of,
)
