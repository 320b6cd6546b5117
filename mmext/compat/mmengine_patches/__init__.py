"""Patches of MMEngine's modules and classes, where no subclass or registry entry can reach."""
