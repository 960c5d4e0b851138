"""`fairslice demo`: the real agent, arbiter and interposer at work on a simulated GPU."""
