"""What differs between the releases that tunerhub runs on, a module for each library. No other code asks a version."""
