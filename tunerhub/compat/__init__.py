"""Other tools' spellings, translated into tunerhub's own nodes."""
