"""Measuring a loaded model's speed, and how far its precisions agree."""
