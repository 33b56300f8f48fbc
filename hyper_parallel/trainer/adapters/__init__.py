"""Our loader inside other projects' trainers."""
