"""Layers, and the tools that put them into a model."""
