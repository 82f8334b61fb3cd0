"""What runs a network. The rest of the engine sees only `interface.Backend`."""
