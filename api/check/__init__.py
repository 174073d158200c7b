"""Compares what kvmesh offers with the snapshots of its last release."""
