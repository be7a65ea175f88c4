"""Device code only. The launchers one level up choose tiles, allocate and launch."""
