"""What a host's files should hold and which changes are owed. Pure: no I/O, no pyinfra."""
