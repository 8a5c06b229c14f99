"""Test rigs and stand-ins. Not packaged, and independent of the product."""
