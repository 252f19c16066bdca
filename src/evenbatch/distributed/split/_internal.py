"""What the rest of the package needs of context parallelism. It needs transformers."""

from evenbatch.distributed.split._forward import check_can_split, install
from evenbatch.distributed.split._share import Block
