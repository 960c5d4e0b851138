"""What a period's bills add up to, and which requests would cost less."""
