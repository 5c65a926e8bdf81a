"""The interface that a training loop is written against."""
