"""The files of an indexed corpus, a module for each ending."""
