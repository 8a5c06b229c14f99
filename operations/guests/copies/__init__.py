"""Takes copies of a whole guest, and puts them back."""
