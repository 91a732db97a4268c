"""ModelScope's spellings, translated into tunerhub's own nodes before the layers merge."""
