"""What a disk image is, judged from a few byte ranges of it."""
