"""Backends, which run a network on a device. The rest of the engine uses them through `interface.Backend`."""
