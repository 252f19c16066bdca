"""The jobs that evenbatch does on its plan. None imports another."""
