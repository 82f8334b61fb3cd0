"""Other servers' protocols, as thin adapters over the one engine."""
