"""A model of one node in virtual time: the real fair queue, over modelled interposers and GPUs."""
