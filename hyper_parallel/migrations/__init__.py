"""What older releases stored, turned into today's formats. No other module knows an older format."""
