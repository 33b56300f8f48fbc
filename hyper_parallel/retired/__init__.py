"""Released names that the product no longer needs, kept working for the programs that use them."""
