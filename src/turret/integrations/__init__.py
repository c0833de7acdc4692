"""Other systems that Turret talks to: object storage and experiment trackers."""
