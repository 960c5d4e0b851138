"""Other systems' requests and files, translated into ours. Nothing else reads them."""
