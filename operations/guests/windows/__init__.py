"""Installs Windows on a guest, and makes templates of installed guests."""
