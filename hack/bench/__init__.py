"""`make bench`: shares and costs in real time, each beside the bare simulated driver."""
