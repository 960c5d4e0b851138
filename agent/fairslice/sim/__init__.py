"""The simulated GPU and the demo. Nothing that enforces imports this."""
