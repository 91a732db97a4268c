"""`tunerhub doctor`: tiny runs on the real device, against a textbook loop on the CPU."""
