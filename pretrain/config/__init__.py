"""Typed, frozen config classes, and their loading from presets, YAML files and overrides."""
