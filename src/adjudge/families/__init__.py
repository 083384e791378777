"""A file for each family of models: how it is recognised, which files it needs, its prompt and its readout."""
