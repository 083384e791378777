"""The architectures of language models, a short file for each, and the blocks that they share."""
