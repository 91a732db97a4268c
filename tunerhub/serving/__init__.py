"""`tunerhub serve`: OpenAI's API over our samplers. Only `web.py` and `server.py` need the extra `serve`."""
