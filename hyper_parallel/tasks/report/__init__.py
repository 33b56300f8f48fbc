"""What tasks show: words, shares, charts and pages."""
