"""Dynamic Resource Allocation: what ResourceSlices and ResourceClaims say."""
