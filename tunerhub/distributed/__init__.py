"""The processes of one run. With a single process, everything here does the obvious thing at no cost."""
