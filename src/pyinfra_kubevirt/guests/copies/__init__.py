"""Copies of a whole guest: snapshots, backups and clones."""
