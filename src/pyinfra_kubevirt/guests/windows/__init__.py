"""Installing Windows with no clicks: its ISO, its answer file and its scripts."""
