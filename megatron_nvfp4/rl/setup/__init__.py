"""A run's settings, and the checks that they pass before a model is built."""
