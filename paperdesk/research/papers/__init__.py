"""Reproductions of four papers, each by its published protocol and by a causal version of that protocol.

Some published protocols have look-ahead bias. They exist only in this package, which no trading code imports.
"""
