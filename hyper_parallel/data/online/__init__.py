"""Raw files, read by blocks, and the datasets that transform their records on the fly."""
