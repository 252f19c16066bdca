"""What other layers need of the tasks as a whole. It loads without PyTorch."""

from evenbatch.tasks import _defaults as defaults
