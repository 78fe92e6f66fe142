"""Traces through the model: takes bursts to be kept, and plays them back."""
