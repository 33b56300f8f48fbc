"""Mosaic's MDS format: which shards a folder has, and what a shard holds."""
