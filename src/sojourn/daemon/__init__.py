"""The start-up code that the three daemons share."""
