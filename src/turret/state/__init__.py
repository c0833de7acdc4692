"""What a run is, where it stands, and how workers keep the same view of it."""
