"""Conversations with images, video and audio."""
