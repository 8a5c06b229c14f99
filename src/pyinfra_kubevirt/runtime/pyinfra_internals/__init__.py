"""What relies on how pyinfra runs operations. Check this folder when its version changes."""
