# Samples joined and cut at row ends. Not for chat or media.
strategy: concat
