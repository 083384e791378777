"""Deciding: a state and typed questions in, probabilities out. Each optional feature wraps the `Decider`."""
