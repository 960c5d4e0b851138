"""What a container was given, and what it uses."""
