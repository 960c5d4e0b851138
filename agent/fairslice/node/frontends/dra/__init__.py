"""The front end for ResourceClaims."""
