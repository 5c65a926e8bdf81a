"""Hugging Face models: importing their weights, and exporting a run's."""
