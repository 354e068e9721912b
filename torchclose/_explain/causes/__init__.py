"""Each module forms hypotheses of some kinds, and checks them against the data they speak of."""
