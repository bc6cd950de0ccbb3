"""Dropforge inside inference engines."""
