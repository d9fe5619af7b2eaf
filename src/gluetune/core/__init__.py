"""The interfaces that backbones, readouts, parts and steps meet."""
