"""Opening sources as running models: the table of families, and the loader."""
