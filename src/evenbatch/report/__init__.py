"""Set a plan beside fixed-size batches, for `evenbatch plan`. Nothing here is public."""
