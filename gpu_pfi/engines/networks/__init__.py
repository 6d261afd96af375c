"""Networks, whose first layer moves with the shuffled column alone."""
