"""Alternative hypotheses of where the aircraft is, and the map searches that decide among them."""
