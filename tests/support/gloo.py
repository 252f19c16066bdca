"""What FSDP needs on CPUs."""

from torch.distributed.fsdp import FSDPModule


def averaging(model):
    """Asked for a mean, PyTorch 2.8's Gloo gives the sum. So FSDP is told to divide by itself."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)
    return model
