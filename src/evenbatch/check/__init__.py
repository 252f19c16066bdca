"""`evenbatch check`: prove on the user's own machine that batching changes no result."""
