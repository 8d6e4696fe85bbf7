"""A comparison of the coresets of BICO, BIRCH and StreamKM++."""
