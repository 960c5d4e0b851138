"""What the long-running programs share."""
