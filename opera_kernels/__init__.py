"""Fast, exact reference log-probabilities."""
