"""A stand-in for Microsoft's ISO: its layout and its prompt, with a small Linux as Setup."""
