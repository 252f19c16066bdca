"""Score targets under a model's output layer, without holding all its logits."""
