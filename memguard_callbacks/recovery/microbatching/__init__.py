"""The remedy of running a step once for each piece of its batch."""
