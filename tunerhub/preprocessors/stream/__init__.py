"""Encoding a corpus while it is trained on.

A *strand* is one source, or several that are read as one. It fills a *buffer* with rows and shuffles them. A *portion*
of those at a time is encoded, and its examples are shuffled again. An update takes each strand's share of examples.
What a run must know before it starts, it learns from a *sample* of the first rows.
"""
